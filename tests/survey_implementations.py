"""Certifies every bundled implementation with its known failures, and writes the matrix in docs/implementations.md.

    tox -e implementations [-- --reports FOLDER --reuse NAME ...]

Exits with 1, and leaves the page alone, unless every verdict is `certified` or `known-failures`.
With names it certifies only those, and writes the matrix only if the folder has the certificates of all the others.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from conformance.errors import UsageError
from conformance.loading.implementation import ADAPTERS, PARTS, ROOT, bundled
from conformance.verdict import certificate

BEGIN, END = "<!-- matrix -->\n", "<!-- end of matrix -->\n"
GOOD_VERDICTS = ("certified", "known-failures")
# Under a good verdict, a clause is `not-run` only where a listed failure blocks it.
CELLS = {"passed": "pass", "known-failure": "**fail**", "not-run": "blocked"}
# The gravest first.
HARMS = {"wrong-numbers": "**wrong**", "lost-state": "**lost**", "raises": "raises", "not-offered": "not offered"}
# A failure that is no defect of the library is shown by the category of its entry.
CATEGORIES = {"by-design": "by design", "not-offered": "not offered", "set-up": "our set-up"}
# What is slow to import. Fabric is not here, because it reads RANK on import.
PRELOADS = {
    "accelerate": "accelerate",
    "megatron": "megatron.core",
    # Its adapter sets variables that it reads on import.
    **dict.fromkeys(["deepspeed", "deepspeed-zero2", "deepspeed-zero3"], "conformance.adapters.deepspeed"),
}


def names():
    """The reference and PyTorch come first, as what the others are held against."""
    return list(dict.fromkeys(["reference", "torch", *bundled()]))


def certify(name, folder, jobs):
    known = ADAPTERS / "known_failures" / f"{name}.toml"
    command = [sys.executable, "-m", "conformance", "certify", "--impl", name, "--report", str(folder.resolve())]
    command += ["--known-failures", str(known)] if known.exists() else []
    command += ["--preload", PRELOADS[name]] if name in PRELOADS else []
    command += ["--jobs", jobs] if jobs else []
    (folder / certificate.FILE).unlink(missing_ok=True)
    subprocess.run(command, cwd=ROOT, check=False)


def objection(name, folder):
    """Why this folder's certificate cannot go into the matrix, if it cannot."""
    try:
        found = certificate.read(folder / certificate.FILE)
    except UsageError as error:
        return str(error)
    if found["implementation"]["name"] != name:
        return f"{folder} holds a certificate of {found['implementation']['name']}"
    if found["level"] != "strict" or found["parts"] != [p for p in PARTS if p not in found["unclaimed_parts"]]:
        return f"the certificate in {folder} leaves out a level or a part"
    return None if found["verdict"] in GOOD_VERDICTS else f"its verdict is {found['verdict']}: see {folder}"


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def cell(clause):
    if clause["status"] == "known-failure":
        return failure_cell(clause)
    if clause["status"] == "passed" and clause.get("refused_its_point"):
        # The clause allows that, but a reader would take "pass" to mean that the feature works.
        return f"refuses {clause['refused']} of {clause['cases']}"
    return CELLS[clause["status"]]


def failure_cell(clause):
    """A trainer's defect is shown by the harm of its gravest cause, unless the certificate is too old."""
    words = CELLS["known-failure"]
    if clause.get("known_failure_category") in CATEGORIES:
        words = CATEGORIES[clause["known_failure_category"]]
    elif clause["part"] == "trainer" and "harm" in clause["failure"]:
        words = HARMS[clause["failure"]["harm"]]
    if "known_failure_upstream" in clause:
        return f"[{words}]({clause['known_failure_upstream']})"
    return words


def gravity(row):
    unlinked = [text.removeprefix("[").partition("](")[0] for text in row]
    return min((rank for rank, words in enumerate(HARMS.values()) if words in unlinked), default=len(HARMS))


def part_table(part, certificates):
    claimants = {name: found for name, found in certificates.items() if part in found["parts"]}
    columns = [{c["id"]: c for c in found["clauses"] if c["part"] == part} for found in claimants.values()]
    levels = {id: clause["level"] for column in columns for id, clause in column.items()}
    rows = [
        [f"`{id}`", level, *(cell(column[id]) if id in column else "not run" for column in columns)]
        for id, level in sorted(levels.items(), key=lambda item: (item[1], item[0]))
    ]
    passed = [f"{sum(c['status'] == 'passed' for c in column.values())} of {len(column)}" for column in columns]
    if part == "trainer":
        rows.sort(key=gravity)
    return table(["clause", "level", *claimants], [*rows, ["passed", "", *passed]])


def matrix(certificates):
    settings = {
        f"torch {found['versions']['torch']}, {found['device']}, profile `{found['profile']}`"
        for found in certificates.values()
    }
    parts = sorted(PARTS, key=lambda part: part != "trainer")
    sections = [f"### {part}\n\n{part_table(part, certificates)}" for part in parts]
    return "\n".join([f"From certificates made with {'; '.join(sorted(settings))}.\n", *sections])


def write(page, text):
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs the lines {BEGIN.strip()} and {END.strip()}")
    page.write_text(before + BEGIN + text + END + after, encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="certify only these (default: all)")
    add("--reports", type=Path, default=ROOT / "build" / "implementations", help="holds a folder for each name")
    add("--reuse", action="store_true", help="certify only those that have no good certificate there yet")
    add("--page", type=Path, default=ROOT / "docs" / "implementations.md", help="where the matrix goes")
    add("--jobs", help="passed on to certify")
    args = parser.parse_args(arguments)
    folders = {name: args.reports / name for name in names()}
    if unknown := [name for name in args.names if name not in folders]:
        parser.error(f"{unknown[0]} is none of {', '.join(folders)}")
    chosen = list(dict.fromkeys(args.names or folders))
    for name in chosen:
        if not args.reuse or objection(name, folders[name]):
            certify(name, folders[name], args.jobs)
    objections = {name: text for name, folder in folders.items() if (text := objection(name, folder))}
    if objections.keys() & chosen:
        sys.exit("\n".join(f"{name}: {objections[name]}" for name in chosen if name in objections))
    if objections:
        print(
            f"All {len(chosen)} ended as expected. The matrix is unchanged, as it also needs {', '.join(objections)}."
        )
        return
    write(args.page, matrix({name: certificate.read(folder) for name, folder in folders.items()}))
    print(f"All {len(folders)} ended as expected. The matrix is in {args.page}.")


if __name__ == "__main__":
    main()
