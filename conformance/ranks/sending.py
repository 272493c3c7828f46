"""Sends a user's own functions, closures too, to workers."""

import io
import marshal
import os
import pickle
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from conformance.errors import UsageError
from conformance.loading import locations


def pickled(value: object) -> bytes:
    import cloudpickle  # certifying needs none of it

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            # cloudpickle drops the file's name, without which a traceback has no source.
            if isinstance(obj, types.CodeType):
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except Exception as error:
        raise UsageError(f"an argument cannot be sent to a worker ({error}): create it inside your function") from error
    return file.getvalue()


def received(value: object) -> Callable[[], Any]:
    """A task that gives a worker this process's imports and working folder, and returns `value` there."""
    return partial(_receive, pickled(value), locations.search_path(), locations.of_loaded_modules(), os.getcwd())


def _receive(payload: bytes, path: list[str], loaded: dict[str, str], folder: str) -> Any:
    os.chdir(folder)
    locations.follow(path, loaded)
    return pickle.loads(payload)
