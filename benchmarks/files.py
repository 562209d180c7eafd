"""Whole processes reading files, and the memory that fits take."""

import atexit
import json
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import polars as pl

import betahat as bh
from benchmarks.data import make
from benchmarks.harness import Peer, Race, timed, workload

SCRIPT = """
import sys, pandas, statsmodels.formula.api as smf
fit = smf.ols(sys.argv[1], pandas.read_csv(sys.argv[2])).fit()
fit.summary()
print(fit.params.tolist())
"""
# A child's peak memory starts from its parent's, so a small process stands in between.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
BETAHAT = [sys.executable, "-m", "betahat"]


def scratch() -> Path:
    """Make a folder that lasts as long as the process."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def write_csv(n_rows: int, n_columns: int) -> tuple[str, Path]:
    made, path = make(n_rows, n_columns), scratch() / "rows.csv"
    made.polars(made.number()).write_csv(path, float_precision=6)
    return made.formula, path


def process_race(n_rows: int, n_columns: int, goal: float) -> Race:
    formula, path = write_csv(n_rows, n_columns)

    def ours() -> list[float]:
        printed = subprocess.check_output([*BETAHAT, "fit", formula, path, "--json"])
        return [row["estimate"] for row in json.loads(printed)["tidy"]]

    def script() -> list[float]:
        return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, formula, path]))

    return Race(ours, [Peer("pandas + statsmodels script", script, goal)])


workload("targets", "`betahat fit`, small CSV, whole process")(partial(process_race, 400, 4, 2))
workload("targets", "`betahat fit`, 500 MB CSV, whole process")(
    partial(process_race, 2_350_000, 20, 4)
)


def measure(*arguments: object) -> tuple[float, float]:
    """Return the seconds and the peak resident megabytes of a command of betahat's."""
    command = [sys.executable, "-c", MEASURED, *BETAHAT, *map(str, arguments)]
    seconds, printed = timed(lambda: subprocess.check_output(command))
    return seconds, float(printed)


@workload("memory", "Frames")
def frames() -> list[str]:
    made, rows = make(1_000_000, 50), []
    for model, y in [("ols", made.number()), ("logit", made.event()), ("lda", made.classes(5))]:
        frame = made.pandas(y)
        bh.fit("y ~ .", frame[:1000], model)  # imports are not the fit's
        tracemalloc.start()
        bh.fit("y ~ .", frame, model)
        added = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        bound = 0.15 * frame.size * 8 / 1e6 + 50
        rows.append(f"| `{model}` on a 408 MB frame | {added:.0f} MB added | {bound:.0f} MB |")
    return rows


@workload("memory", "500 MB CSV")
def large_csv() -> list[str]:
    formula, path = write_csv(2_350_000, 20)
    model = path.with_name("model.json")
    commands = {
        "fit": ["fit", formula, path, "--save", model],
        "predict": ["predict", model, path, "-o", path.with_name("scored.csv")],
    }
    return [
        f"| `betahat {name}` on a 500 MB CSV | {measure(*arguments)[1]:.0f} MB | 700 MB |"
        for name, arguments in commands.items()
    ]


def parquet_copies(frame: pl.DataFrame, n_files: int) -> Path:
    """Write a folder of equal files. Links would not do, since a linked file is read once."""
    folder = scratch()
    frame.write_parquet(first := folder / "0.parquet")
    for part in range(1, n_files):
        shutil.copyfile(first, folder / f"{part}.parquet")
    assert bh.ols("y ~ 1", folder).nobs == n_files * len(frame)
    return folder


@workload("memory", "100M rows of Parquet")
def hundred_million() -> list[str]:
    made = make(1_000_000, 20)
    frame = made.polars(made.event())
    folders = [parquet_copies(frame, millions) for millions in (10, 100)]  # 17 GB
    rows = []
    for model in ("ols", "logit"):
        (short, _), (long, peak) = (
            measure("fit", "y ~ .", folder, "--model", model) for folder in folders
        )
        measured = f"{peak:.0f} MB; {long:.0f} s, {long / short:.1f} times 10M rows"
        rows.append(f"| `{model}` on 100M x 20 of Parquet | {measured} | 700 MB; 12 times |")
    return rows
