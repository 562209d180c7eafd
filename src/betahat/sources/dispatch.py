"""Which source reads which kind of data."""

from betahat.errors import DataError
from betahat.sources.examples import PREFIX, example_table
from betahat.sources.frames import frame_source
from betahat.sources.table import Source


def as_source(data: object) -> Source:
    """Wrap whatever a user may pass as `data`, reading no more than its column names."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str) and data.startswith(PREFIX):
        data = example_table(data)
    if frame := frame_source(data):
        return frame
    raise DataError(
        f"A {type(data).__name__} cannot be used as data. Give a data frame, a dict of columns "
        "such as {'x': x, 'y': y}, or the path of a file."
    )
