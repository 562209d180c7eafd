"""Print the tables of docs/accuracy-and-speed.md."""

import argparse
import os
import subprocess
import sys
import warnings
from importlib import import_module

from benchmarks.harness import WORKLOADS, Race, run_race

MODULES = (
    "regression",
    "classification",
    "generalized",
    "penalized",
    "panels",
    "surveys",
    "mixed",
    "by_group",
    "inference",
    "small_calls",
    "untidy",
    "files",
    "shapes",
    "thresholds",
    "everything",
    "clusters",
)
RACE_HEADER = (
    "| Workload | betahat, ms | Peer | Peer, ms | Ratio | Target |\n|---|--:|---|--:|--:|---|"
)
HEADERS = {
    "memory": "| Workload | Measured | Bound |\n|---|---|---|",
    "thresholds": "| Setting | Size | CPU ms | Size | CPU ms | Ratio |\n|---|--:|--:|--:|--:|---|",
    "cliffs": "| Call | CPU ms | Bound |\n|---|--:|---|",
    "one row": "| One row, from | µs | Target |\n|---|--:|---|",
    "everything": (
        "| Call | 300 rows, ms | 100,000 rows, ms | Growth from 10,000 | Peer | Ratio, 300 "
        "| Ratio, 100,000 |\n|---|--:|--:|--:|---|--:|--:|"
    ),
    "tenfold": (
        "| Call | Usual size, CPU ms | 10x rows | 10x columns | 10x levels | 10x groups |\n"
        "|---|--:|--:|--:|--:|--:|"
    ),
}
# These slow a current NumPy, or every start of Python.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run workloads whose group or name has one")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for module in MODULES:
        import_module(f"benchmarks.{module}")
    if arguments.one:
        warnings.simplefilter("ignore")
        result = WORKLOADS[arguments.one][1]()
        rows = run_race(arguments.one, result) if isinstance(result, Race) else result
        for row in rows:
            print(row, flush=True)
        return

    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    failures = 0
    for group in dict.fromkeys(group for group, _ in WORKLOADS.values()):
        names = [
            name
            for name, (own, _) in WORKLOADS.items()
            if own == group and any(w in (own, "") or w in name for w in arguments.words or [""])
        ]
        if names:
            print(f"\n### {group.capitalize()}\n\n{HEADERS.get(group, RACE_HEADER)}", flush=True)
        for name in names:
            # A process each, so that one library's threads and memory cannot slow the next.
            command = [sys.executable, "-m", "benchmarks", "--one", name]
            failures += subprocess.run(command, env=environment, check=False).returncode != 0
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
