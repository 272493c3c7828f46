"""Runs one step within its time, and keeps its result beside those of earlier calls."""

import json
import signal
import subprocess
import time

SUMMARY = "summary.md"
_RESULT, _LOG = "step.json", "log.txt"
_ENDING_SECONDS = 20  # for an interrupted run to write its certificate
_OUTCOMES = {0: "passed", 3: "incomplete"}


def forget(folder):
    """So that an old result cannot pass for that of a step that is never reached."""
    (folder / _RESULT).unlink(missing_ok=True)


def run(command, folder, environment, limit):
    folder.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with (folder / _LOG).open("w") as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        outcome = _OUTCOMES.get(process.wait(limit), "failed")
    except subprocess.TimeoutExpired:
        outcome = "out of time"
        _end(process)
    lines = (folder / _LOG).read_text(errors="replace").strip().splitlines() or [""]
    seconds = round(time.monotonic() - start)
    result = {"outcome": outcome, "seconds": seconds, "last_line": lines[-1].strip("= "), "command": command}
    (folder / _RESULT).write_text(json.dumps(result, indent=1))
    return result


def _end(process):
    process.send_signal(signal.SIGINT)
    try:
        process.wait(_ENDING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def summarise(out, names):
    rows = [("step", "outcome", "seconds", "last line"), ("---",) * 4]
    for name in names:
        if (file := out / name / _RESULT).exists():
            result = json.loads(file.read_text())
            rows.append((name, result["outcome"], result["seconds"], result["last_line"].replace("|", r"\|")))
        else:
            rows.append((name, "not run", "", ""))
    (out / SUMMARY).write_text("".join(f"| {' | '.join(map(str, row))} |\n" for row in rows))
