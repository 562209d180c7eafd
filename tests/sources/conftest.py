"""Files to read, and sizes small enough that they span many chunks."""

import pytest

from betahat.sources.csv import lines
from betahat.sources.files import spool, streams


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_sizes(monkeypatch):
    """Make a few thousand rows behave as many millions do."""
    monkeypatch.setattr(lines, "CHUNK_BYTES", 8192)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 16_384)
    monkeypatch.setattr(spool, "PART_BYTES", 8192)
    monkeypatch.setattr(streams, "PART_BYTES", 8192)
