"""Files of clauses that an implementation is known to fail, each with a reason."""

import contextlib
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, Specifier, SpecifierSet
from packaging.version import Version

from conformance.errors import Failure, UsageError
from conformance.parts import catalogue
from conformance.text import printable

from .certificate import failures

FORMAT = 1
CATEGORIES = ("defect", "by-design", "not-offered", "set-up")
_NOTES = ("category", "documented", "upstream")  # they explain a failure, and excuse nothing
_FIELDS = ("reason", "torch", "allow", "causes", *_NOTES)
_ONLY_IF_ALLOWED = ("hang", "crash")
_ADDRESS = re.compile(r"https?://[^\s<>()|]+")  # it has to fit into a link, in HTML and in a Markdown table


@dataclass(frozen=True)
class KnownFailure:
    """The entry of one clause in a known-failures file."""

    reason: str
    allow: tuple[str, ...] = ()  # "hang" and "crash", which are excused only if they are listed here
    only_for: str = ""  # the entry's range of torch versions, if the running one is outside it
    causes: tuple[str, ...] = ()  # if there are any, only failures with these causes are excused
    category: str = ""
    documented: str = ""  # where the library's documentation says so
    upstream: str = ""  # the address of a report to the library

    def for_certificate(self) -> dict[str, str]:
        """The keys that a listed clause gets."""
        keys = {"known_failure": printable(self.reason)}
        for name in _NOTES:
            if getattr(self, name):
                keys[f"known_failure_{name}"] = printable(getattr(self, name))
        return keys

    def excuses(self, failure: Failure, first_kind: str) -> bool:
        """Whether the entry covers this failure. `first_kind` is the kind of the clause's first failure."""
        if self.causes:
            return printable(failure.cause.name) in self.causes or failure.kind in self.allow
        # Without `causes`, an entry that covers the first failure covers whatever is met after it.
        return self._allows(first_kind) or self._allows(failure.kind)

    def _allows(self, kind: str) -> bool:
        return kind not in _ONLY_IF_ALLOWED or kind in self.allow


def read(path: Path, torch_version: str) -> dict[str, KnownFailure]:
    """The entries that apply to this version of torch. All of them are validated."""
    return applying(read_all(path, torch_version))


def applying(entries: dict[str, KnownFailure]) -> dict[str, KnownFailure]:
    return {id: entry for id, entry in entries.items() if not entry.only_for}


def read_all(path: Path, torch_version: str) -> dict[str, KnownFailure]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        found = document.pop("format", FORMAT)
        if found != FORMAT:
            raise UsageError(f"it has format {found!r}, and this release reads format {FORMAT}")
        entries: dict[str, KnownFailure] = {}
        for id, table in _tables(document):
            if catalogue.find(id).id in entries:
                raise UsageError(f"{id} is listed twice")
            entries[id] = _entry(id, table, Version(torch_version))
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot use the known failures in {path}: save the file as UTF-8 ({error})") from None
    except (OSError, RecursionError, tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"cannot use the known failures in {path}: {error}") from None
    return entries


def _tables(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each clause id with its fields. TOML reads an unquoted id as nested tables, which this joins again."""
    fields = {}
    if prefix:
        fields = {key: value for key, value in table.items() if _is_field(prefix, key, value)}
        if fields or not table:
            yield prefix, fields
    for key, value in table.items():
        if key in fields:
            continue
        id = f"{prefix}.{key}" if prefix else key
        if isinstance(value, dict):
            yield from _tables(value, id)
        else:
            yield id, {"reason": value}  # the short form, id = "reason"


def _is_field(prefix: str, key: str, value: Any) -> bool:
    """Whether `key` belongs to the entry `prefix`, and is not the next word of a longer clause id."""
    if key in _FIELDS:
        return True
    continues_id = f"{prefix}.{key}" in catalogue.CLAUSES or isinstance(value, dict)
    return prefix in catalogue.CLAUSES and not continues_id


def _entry(id: str, table: dict[str, Any], torch: Version) -> KnownFailure:
    unknown = table.keys() - set(_FIELDS)
    if unknown:
        raise UsageError(f"{id} has the unknown key {min(unknown)!r}: an entry takes {', '.join(_FIELDS)}")
    reason = table.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f'{id} needs a reason, as reason = "why it fails"')
    allow = table.get("allow", [])
    if not isinstance(allow, list) or any(kind not in _ONLY_IF_ALLOWED for kind in allow):
        raise UsageError(f'{id} has allow = {allow!r}: it takes a list of "hang" and "crash"')
    causes = table.get("causes", [])
    if "causes" in table and not (isinstance(causes, list) and set(map(type, causes)) == {str}):
        raise UsageError(f'{id} has causes = {causes!r}: it takes a list of names, such as ["wrong value"]')
    versions = table.get("torch", "")
    only_for = ""
    if not _in_range(id, torch, versions):
        only_for = versions
    return KnownFailure(reason.strip(), tuple(allow), only_for, tuple(causes), **_notes(id, table))


def _in_range(id: str, torch: Version, versions: object) -> bool:
    if isinstance(versions, str):
        with contextlib.suppress(InvalidSpecifier):
            return all(_meets(torch, specifier) for specifier in SpecifierSet(versions))
    raise UsageError(f'{id} has torch = {versions!r}: it takes a range such as ">=2.11,<2.14"')


def _notes(id: str, table: dict[str, Any]) -> dict[str, str]:
    notes = {}
    for name in _NOTES:
        if name not in table:
            continue
        if not isinstance(table[name], str) or not table[name].strip():
            raise UsageError(f"{id} has {name} = {table[name]!r}: it takes a text that is not empty")
        notes[name] = table[name].strip()
    if "category" in notes and notes["category"] not in CATEGORIES:
        raise UsageError(f"{id} has category = {notes['category']!r}: it takes one of {', '.join(CATEGORIES)}")
    if notes.get("category") == "by-design" and "documented" not in notes:
        raise UsageError(f'{id} is by design, and needs documented = "where the library says so"')
    if "upstream" in notes and not _ADDRESS.fullmatch(notes["upstream"]):
        raise UsageError(f"{id} has upstream = {notes['upstream']!r}: it takes one address, as https://HOST/PATH")
    return notes


def _meets(torch: Version, specifier: Specifier) -> bool:
    """2.13.0+cpu and 2.13.0a0 count as 2.13.0, unless the specifier itself names a build or a pre-release."""
    if re.fullmatch(r"v?[\d.]+\*?", specifier.version) and specifier.operator != "===":
        return specifier.contains(torch.base_version, prereleases=True)
    return specifier.contains(str(torch), prereleases=True)


def starting_file(certificate: dict[str, Any]) -> str:
    """The text of a known-failures file with an entry for each clause that failed."""
    lines = [f"format = {FORMAT}"]
    for clause in certificate["clauses"]:
        if clause.get("failure"):
            lines += ["", *_starting_entry(clause)]
    return "\n".join(lines) + "\n"


def _starting_entry(clause: dict[str, Any]) -> list[str]:
    """Its reason is the message of the most severe failure, until the user writes a better one."""
    most_severe = clause["failure"]
    first_line = most_severe["message"].strip().partition("\n")[0]
    reason = clause.get("known_failure") or first_line or most_severe["kind"]
    lines = [f"[{_string(clause['id'])}]", f"reason = {_string(reason)}"]

    kinds = set()
    causes = []
    for failure in failures(clause):
        kinds.add(failure["kind"])
        if "cause" in failure:  # an older certificate has none
            causes.append(failure["cause"])
    allow = [kind for kind in _ONLY_IF_ALLOWED if kind in kinds]
    for key, items in (("allow", allow), ("causes", causes)):
        if items:
            lines.append(f"{key} = [{', '.join(map(_string, items))}]")
    for name in _NOTES:
        if f"known_failure_{name}" in clause:
            lines.append(f"{name} = {_string(clause[f'known_failure_{name}'])}")
    return lines


def _string(text: str) -> str:
    return json.dumps(printable(text), ensure_ascii=False)  # a printable JSON string is a TOML one
