"""`python -m tests.mutation [FILE_GLOB ...]`: cosmic-ray mutates `reference/`, and the conformance suite kills.

cosmic-ray's own runner would import torch anew for each mutant, so only its operators are used.
Exit 1 if a mutant survives that `mutation_survivors.toml` does not explain.
"""

import argparse
import ast
import sys
import tempfile
import tomllib
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

from conformance.parts import catalogue

from .faults.catalogue import REFERENCE, write_package
from .faults.hunt import first_failure

# The oracle is no part of an implementation, so no clause can kill its mutants.
CLAUSES_BY_FILE = {
    "functional/*": ["functional.*"],
    "named/initial_state.py": ["named.init-state*"],
    "named/fsdp.py": ["named.fsdp.*"],
    "named/*": ["named.*"],
    "tensor_parallel.py": ["replicate.tensor-parallel", "replicate.fully-shard"],
    "data_parallel.py": ["replicate.*"],
    "_torch_private.py": ["named.protocol", "replicate.ignore*", "replicate.tensor-parallel"],
}
# cosmic-ray offers eleven replacements for each arithmetic operator, and most only raise a TypeError.
ARITHMETIC = ("Add_Sub", "Sub_Add", "Mul_Div", "Mul_Add", "Div_Mul", "Pow_Mul", "BitOr_BitAnd", "BitXor_BitAnd")
COMPARISONS = (
    "Eq_NotEq",
    "NotEq_Eq",
    "NotEq_Lt",
    "NotEq_Gt",
    "Lt_LtE",
    "LtE_Lt",
    "Gt_GtE",
    "GtE_Gt",
    "Is_IsNot",
    "IsNot_Is",
)
SURVIVORS = tomllib.loads(Path(__file__).with_name("mutation_survivors.toml").read_text())["survivors"]


def operators():
    for name in sorted(plugins.operator_names()):
        kind, _, change = name.removeprefix("core/").partition("_")
        wanted = {"ReplaceBinaryOperator": ARITHMETIC, "ReplaceComparisonOperator": COMPARISONS}.get(kind, [change])
        if change in wanted and not plugins.get_operator(name).arguments():
            yield plugins.get_operator(name)()


def unobservable(source):
    """The spans of annotations and of the text of errors and warnings, which no clause may read."""
    for node in ast.walk(ast.parse(source)):
        parts = [getattr(node, field, None) for field in ("annotation", "returns")]
        for part in [*parts, node if isinstance(node, ast.JoinedStr) else None]:
            if part is not None:
                yield (part.lineno, part.col_offset), (part.end_lineno, part.end_col_offset)


def mutants(source):
    """(line number, mutated line, mutated source), in the order of the file."""
    found, spans, nodes = set(), list(unobservable(source)), list(ast_nodes(get_ast(source)))
    for operator in operators():
        starts = [start for node in nodes for start, _ in operator.mutation_positions(node)]
        for occurrence, start in enumerate(starts):
            if not any(first <= start < last for first, last in spans):
                mutated = mutate_code(source, operator, occurrence)
                line, text = source.splitlines()[start[0] - 1].strip(), mutated.splitlines()[start[0] - 1].strip()
                following = source.splitlines()[start[0] % len(source.splitlines())].strip()
                if line.startswith("@") and "(eq" not in text:  # a decorator was removed
                    text = f"without {line} on {following}"
                found.add((start[0], text, mutated))
    return sorted(found)


def killer(file, mutated, clauses, generated):
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = first_failure(write_package(REFERENCE, {file: mutated}, folder), clauses, 20, generated)
        except RuntimeError as error:
            if "could not be set up" not in str(error):
                raise
            return "import"
    if outcome:  # the next mutant lies nearby, so the same clause goes first
        clauses.sort(key=lambda clause: clause.id != outcome.id)
    return outcome and outcome.id


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--lines", nargs="+", type=int, help="mutate these lines alone")
    parser.add_argument("--pinned", action="store_true", help="use the pinned cases alone")
    args, counts = parser.parse_args(), Counter()
    for path in sorted(REFERENCE.rglob("*.py")):
        file = path.relative_to(REFERENCE).as_posix()
        only = next((globs for pattern, globs in CLAUSES_BY_FILE.items() if fnmatch(file, pattern)), None)
        if not only or not any(fnmatch(file, glob) for glob in args.globs):
            continue
        clauses = sorted(catalogue.select(only=only), key=lambda clause: clause.on_ranks)
        for line, text, mutated in mutants(path.read_text()):
            if args.lines and line not in args.lines:
                continue
            known = next(
                (
                    entry["kind"]
                    for entry in SURVIVORS
                    if any(fnmatch(f"{file}: {text}", glob) for glob in entry["mutants"])
                ),
                None,
            )
            by = (
                known
                or killer(file, mutated, clauses, False)
                or (not args.pinned and killer(file, mutated, clauses, True))
            )
            status = known or ("killed" if by else "SURVIVED")
            counts[status] += 1
            print(f"{status:<10} {file}:{line}: {text}" + (f"  [{by}]" if status == "killed" else ""), flush=True)
    print(f"{counts.total()} mutants:", ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int("SURVIVED" in counts)


if __name__ == "__main__":
    sys.exit(main())
