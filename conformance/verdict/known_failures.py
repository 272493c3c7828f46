"""Files of clauses that an implementation is known to fail, each with a reason."""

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
class Entry:
    reason: str
    allow: tuple[str, ...] = ()
    only_for: str = ""  # the versions of torch, if this is not one of them
    causes: tuple[str, ...] = ()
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
        """Without `causes`, the kind of the clause's first failure decides, whatever is met after it."""
        if self.causes:
            return printable(failure.cause.name) in self.causes or failure.kind in self.allow
        return any(kind not in _ONLY_IF_ALLOWED or kind in self.allow for kind in (first_kind, failure.kind))


def read(path: Path, torch_version: str) -> dict[str, Entry]:
    """The entries that apply to this version of torch. All of them are validated."""
    return applying(read_all(path, torch_version))


def applying(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {id: entry for id, entry in entries.items() if not entry.only_for}


def read_all(path: Path, torch_version: str) -> dict[str, Entry]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if (found := document.pop("format", FORMAT)) != FORMAT:
            raise UsageError(f"it has format {found!r}, and this release reads format {FORMAT}")
        entries: dict[str, Entry] = {}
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
    """TOML reads an unquoted id as nested tables, which this joins again."""
    own = {key: value for key, value in table.items() if prefix and _is_field(prefix, key, value)}
    if own or (prefix and not table):
        yield prefix, own
    for key, value in table.items():
        if key not in own:
            id = f"{prefix}.{key}" if prefix else key
            yield from _tables(value, id) if isinstance(value, dict) else [(id, {"reason": value})]


def _is_field(prefix: str, key: str, value: Any) -> bool:
    clause_id = f"{prefix}.{key}" in catalogue.CLAUSES
    return key in _FIELDS or (prefix in catalogue.CLAUSES and not clause_id and not isinstance(value, dict))


def _entry(id: str, table: dict[str, Any], torch: Version) -> Entry:
    reason, versions, allow = table.get("reason"), table.get("torch", ""), table.get("allow", [])
    if unknown := table.keys() - set(_FIELDS):
        raise UsageError(f"{id} has the unknown key {min(unknown)!r}: an entry takes {', '.join(_FIELDS)}")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f'{id} needs a reason, as reason = "why it fails"')
    if not isinstance(allow, list) or any(kind not in _ONLY_IF_ALLOWED for kind in allow):
        raise UsageError(f'{id} has allow = {allow!r}: it takes a list of "hang" and "crash"')
    causes = table.get("causes", [])
    if "causes" in table and not (causes and isinstance(causes, list) and all(type(one) is str for one in causes)):
        raise UsageError(f'{id} has causes = {causes!r}: it takes a list of names, such as ["wrong value"]')
    try:
        applies = all(_meets(torch, one) for one in SpecifierSet(versions if isinstance(versions, str) else "?"))
    except InvalidSpecifier:
        raise UsageError(f'{id} has torch = {versions!r}: it takes a range such as ">=2.11,<2.14"') from None
    return Entry(reason.strip(), tuple(allow), "" if applies else versions, tuple(causes), **_notes(id, table))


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
    plain = re.fullmatch(r"v?[\d.]+\*?", specifier.version) and specifier.operator != "==="
    return specifier.contains(torch.base_version if plain else str(torch), prereleases=True)


def starting_file(certificate: dict[str, Any]) -> str:
    """An entry for each clause that failed. Its reason is the gravest message, until the user writes a better one."""
    lines = [f"format = {FORMAT}"]
    for clause in certificate["clauses"]:
        if failure := clause.get("failure"):
            reason = clause.get("known_failure") or failure["message"].strip().partition("\n")[0] or failure["kind"]
            lines += ["", f"[{_string(clause['id'])}]", f"reason = {_string(reason)}"]
            allow = [kind for kind in _ONLY_IF_ALLOWED if any(one["kind"] == kind for one in failures(clause))]
            causes = [one["cause"] for one in failures(clause) if "cause" in one]  # an older certificate has none
            lists = {"allow": allow, "causes": causes}
            lines += [f"{key} = [{', '.join(map(_string, items))}]" for key, items in lists.items() if items]
            for name in _NOTES:
                if f"known_failure_{name}" in clause:
                    lines.append(f"{name} = {_string(clause[f'known_failure_{name}'])}")
    return "\n".join(lines) + "\n"


def _string(text: str) -> str:
    return json.dumps(printable(text), ensure_ascii=False)  # a printable JSON string is a TOML one
