"""The bundled data sets. Their credits and licence are in data/NOTICE.txt."""

from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING

from betahat.base.errors import DataError, listing, quoted, suggestion
from betahat.base.keywords import checks_keywords

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

PREFIX = "example:"


@dataclass(frozen=True)
class Example:
    """An entry in the catalogue of bundled data."""

    name: str
    rows: int
    description: str
    formula: str


EXAMPLES = (
    Example(
        "default",
        10_000,
        "Which credit card holders default (simulated)",
        "default ~ balance + income + student",
    ),
    Example("smarket", 1_250, "Daily S&P 500 returns, 2001 to 2005", "Direction ~ Lag1 + Lag2"),
    Example("caravan", 5_822, "Who buys caravan insurance", "Purchase ~ PPERSAUT + MKOOPKLA"),
    Example("auto", 392, "Fuel economy of cars, 1970 to 1982", "mpg ~ poly(horsepower, 2) + year"),
    Example("carseats", 400, "Child car seat sales (simulated)", "Sales ~ Price + ShelveLoc"),
    Example("hitters", 322, "Baseball players' salaries in 1987", "Salary ~ Hits + Years"),
    Example("wage", 3_000, "Wages of men, 2003 to 2009", "wage ~ ns(age, df=4) + education"),
    Example("portfolio", 100, "Returns of two assets (simulated)", "Y ~ X"),
    Example("iris", 150, "Flowers of three iris species", "Sepal.Length ~ Petal.Length + Species"),
)


@checks_keywords
def example(name: str) -> "pl.DataFrame":
    """Load a bundled data set.

    Parameters
    ----------
    name
        "default", "smarket", "caravan", "auto", "carseats", "hitters", "wage", "portfolio" or
        "iris".

    Examples
    --------
    >>> import betahat as bh
    >>> bh.example("default").shape
    (10000, 4)
    """
    import polars as pl

    return pl.DataFrame(example_table(name))


def example_table(name: str) -> "pa.Table":
    """Load a bundled data set as an Arrow table, which spares importing Polars."""
    import pyarrow as pa
    from pyarrow import csv

    names = [entry.name for entry in EXAMPLES]
    wanted = str(name).removeprefix(PREFIX).casefold()
    if wanted not in names:
        raise DataError(
            f"There is no example {quoted(name)}.{suggestion(wanted, names)} "
            f"Choose from {listing(names, most=len(names))}."
        )
    packed = files(__package__).joinpath("data", f"{wanted}.csv.gz").read_bytes()
    return csv.read_csv(
        pa.input_stream(pa.py_buffer(packed), compression="gzip"),
        read_options=csv.ReadOptions(use_threads=False, block_size=1 << 22),
    )
