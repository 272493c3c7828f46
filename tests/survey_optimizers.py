"""Runs the optimizer check over torch.optim, timm and pytorch-optimizer, and prints the findings as Markdown.

    pip install --no-deps timm pytorch-optimizer opt_einsum
    python -m tests.survey_optimizers [--only GLOB ...] [--write docs/optimizers.md]

Each result goes to stderr in full. Without opt_einsum, the two Kron classes take minutes.
"""

import argparse
import fnmatch
import importlib
import importlib.util
import inspect
import sys
import time
from functools import partial
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

from conformance.checks.optimizer import DTYPES, TIMEOUT, check_each_dtype
from conformance.checks.optimizer.judge import COUPLED
from conformance.errors import UsageError
from conformance.ranks.user_workers import Workers
from conformance.result import Result

LIBRARIES = {"torch.optim": "torch", "timm.optim": "timm", "pytorch_optimizer": "pytorch-optimizer"}
BEGIN, END = "<!-- survey -->\n", "<!-- end of survey -->\n"


def library(module):
    """timm's optimizers need torch alone, but `import timm` needs torchvision. So its `__init__` is passed over."""
    if module == "timm.optim" and "timm" not in sys.modules:
        sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
        sys.modules["timm.models"] = SimpleNamespace(group_parameters=None)
    return importlib.import_module(module)


def optimizers_of(module):
    """The name of each optimizer class that the library exports, and whether it is built from a model."""
    import torch

    classes = {name: item for name, item in vars(library(module)).items() if inspect.isclass(item)}
    if module == "timm.optim":
        classes["kron.Kron"] = library(module).kron.Kron  # offered only through timm's registry
    return {
        name: first_parameter(kind) == "model"
        for name, kind in sorted(classes.items(), key=lambda item: item[0].lower())
        if issubclass(kind, torch.optim.Optimizer) and kind.__module__.startswith(module) and name != "Optimizer"
    }


def first_parameter(kind):
    return next(iter(inspect.signature(kind).parameters))


def build(module, name, groups):
    """The class with its defaults, and with the least that it needs besides."""
    import torch
    from torch.optim.optimizer import required as no_value

    torch.compiler.set_stance("force_eager")  # timm's Kron would wait for a C++ compiler
    kind = attrgetter(name)(library(module))
    if first_parameter(kind) in ("optimizer", "base_optimizer"):
        return kind(torch.optim.AdamW(groups))
    if kind.__module__.startswith("pytorch_optimizer.optimizer.muon") and isinstance(groups[0], dict):
        groups = [{**group, "use_muon": index == 1} for index, group in enumerate(groups)]
    needed = {"base_optimizer": torch.optim.AdamW, "num_iterations": 100, "num_data": 1000, "lr": 0.01}
    no_default = (inspect.Parameter.empty, no_value)
    required = [key for key, item in inspect.signature(kind).parameters.items() if item.default in no_default]
    return kind(groups, **{key: value for key, value in needed.items() if key in required})


def check(target):
    result = Result()
    try:
        for of_dtype in check_each_dtype(target, {}):
            result.properties |= of_dtype.properties
            result.notes += of_dtype.notes
    except UsageError as error:
        for dtype in DTYPES:
            result.add(dtype, "cannot be judged", str(error))
    return result


def survey(module, only):
    results = {}
    with Workers(1, "cpu", TIMEOUT) as workers:
        workers.create(partial(optimizers_of, module))
        (classes,) = workers.call(dict)
    for name, takes_model in classes.items():
        if only and not any(fnmatch.fnmatch(f"{module}:{name}", glob) for glob in only):
            continue
        target = f"{module}:{name}" if takes_model else partial(build, module, name)
        start = time.monotonic()
        results[name] = check(target)
        print(f"{module}:{name} ({time.monotonic() - start:.1f} s)", results[name], sep="\n", file=sys.stderr)
    return results


def section(distribution, results):
    passed = [name for name, result in results.items() if result.verdict == "passed"]
    failed = [name for name, result in results.items() if result.verdict == "failed"]
    unjudged = len(results) - len(passed) - len(failed)
    lines = [f"### {distribution} {version(distribution)}", ""]
    lines += [f"Of {len(results)} classes, {len(passed)} pass, {len(failed)} fail and {unjudged} cannot be judged.", ""]
    if failed or unjudged:
        lines += [f"| optimizer | {' | '.join(DTYPES)} | not restored, or why it is not judged |", "| --- " * 4 + "|"]
        lines += [row(name, result) for name, result in results.items() if name not in passed] + [""]
    coupled = [name for name, result in results.items() if COUPLED in " ".join(result.notes)]
    if coupled:
        lines += [f"Couple their groups: {', '.join(coupled)}.", ""]
    return "\n".join([*lines, f"Pass in both dtypes: {', '.join(passed) or 'none'}.", ""])


def row(name, result):
    cells, lost, reasons = [], [], []
    for entry in result.properties.values():
        if entry.status == "holds":
            cells.append("passed")
            continue
        cells.append(entry.stage or "incomplete")
        if entry.origin:
            lost += [f"`{path}`" for path in entry.origin.split(", ")]
        else:
            reasons.append(entry.text.splitlines()[0])
    text = ", ".join(dict.fromkeys(lost + reasons)).replace("`optimizer.", "`").replace("|", "\\|")
    return f"| `{name}` | {' | '.join(cells)} | {text} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="of MODULE:CLASS, as 'timm*:Ada*'")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace the survey in this page")
    args = parser.parse_args()
    missing = [name for module, name in LIBRARIES.items() if not importlib.util.find_spec(module.split(".")[0])]
    if missing:
        parser.error(f"first run: pip install --no-deps {' '.join(missing)}")
    if args.write and not (args.write.is_file() and all(mark in args.write.read_text() for mark in (BEGIN, END))):
        parser.error(f"{args.write} is not a page with the lines {BEGIN.strip()} and {END.strip()}")
    surveys = {distribution: survey(module, args.only) for module, distribution in LIBRARIES.items()}
    text = "\n".join(section(distribution, results) for distribution, results in surveys.items() if results)
    print(text)
    if args.write:
        page = args.write.read_text()
        args.write.write_text(page.partition(BEGIN)[0] + BEGIN + text + END + page.partition(END)[2])


if __name__ == "__main__":
    main()
