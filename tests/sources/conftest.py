"""Files to read, and sizes small enough that they span many chunks."""

import pytest

from betahat.base import tuning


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
    monkeypatch.setattr(tuning, "CSV_CHUNK_BYTES", 8192)
    monkeypatch.setattr(tuning, "CSV_PARSED_BYTES", 1000)
    monkeypatch.setattr(tuning, "CSV_PARSED_COLUMN_BYTES", 1)
    monkeypatch.setattr(tuning, "SPOOL_MEMORY_BYTES", 16_384)
    monkeypatch.setattr(tuning, "SPOOL_PART_BYTES", 8192)
