"""Helpers shared by the tests."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@cache
def r_answers(name):
    """Load what `tests/r/<name>.R` computed."""
    return json.loads((HERE / "r" / f"{name}.json").read_text(encoding="utf-8"))


@cache
def textbook():
    """Load the figures of An Introduction to Statistical Learning, recomputed in R."""
    return json.loads((HERE / "figures" / "textbook.json").read_text(encoding="utf-8"))


def reference_file(name):
    """Find a data file that cannot be shipped, or skip the test."""
    folder = os.environ.get("BETAHAT_REFERENCE_DATA")
    if not folder:
        pytest.skip("BETAHAT_REFERENCE_DATA is not set")
    return Path(folder) / name
