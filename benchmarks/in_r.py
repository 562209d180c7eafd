"""Time a peer in R, leaving out R's start and the reading of the data."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Run, Timed

_SCRIPT = """
names <- readLines("names")
d <- as.data.frame(matrix(readBin("values", "double", {size}), ncol = length(names)))
names(d) <- names
suppressMessages({{ {setup} }})
seconds <- system.time(answer <- suppressWarnings({{ {call} }}))[["elapsed"]]
writeBin(as.double(c(seconds, answer)), "answer")
"""


def timed_in_r(frame: pd.DataFrame, setup: str, call: str) -> Run:
    """Return what runs `setup`, then times `call`, on a numeric frame that R knows as `d`."""

    def run() -> Timed:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            frame.to_numpy(float).T.tofile(folder / "values")
            (folder / "names").write_text("\n".join(frame.columns) + "\n")
            (folder / "peer.R").write_text(_SCRIPT.format(size=frame.size, setup=setup, call=call))
            subprocess.run(["Rscript", "peer.R"], cwd=folder, check=True)
            seconds, *answer = np.fromfile(folder / "answer")
        return Timed(seconds, answer)

    return run
