"""Linear regression and classification with R's answers, on data of any size."""

from contextlib import suppress

import lazy_loader

# Polars needs this, which can no longer be imported once the main thread has ended.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, so commands start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
