"""Which model answers which verb, as committed in `verb_table.csv`.

After a change that is meant to alter it, in the folder tests: python -m invariance --table
"""

import csv
from functools import cache
from pathlib import Path

PATH = Path(__file__).with_suffix(".csv")
WORKS, REFUSED = "works", "refused"


@cache
def expected():
    """Map a row, such as "ols" or "ols | absorbed", to its cells by column."""
    with PATH.open(encoding="utf-8", newline="") as file:
        return {row.pop("model"): row for row in csv.DictReader(file)}


def row_name(model, absorbs):
    return f"{model} | absorbed" if absorbs else model


def works(model, absorbs, column):
    return expected().get(row_name(model, absorbs), {}).get(column) == WORKS


def write(rows):
    with PATH.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["model", *next(iter(rows.values()))])
        writer.writerows([name, *cells.values()] for name, cells in rows.items())
