import warnings

import pytest

from conformance.errors import CannotRun


def result_of(check, *arguments, **options):
    """What a check found, whether it returned that or raised it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return check(*arguments, **options)
    except (AssertionError, CannotRun) as error:
        if not hasattr(error, "result"):
            pytest.fail(f"it raised without a result: {error}")
        return error.result


def failing(result):
    return [name for name, one in result.properties.items() if one.status == "fails"]
