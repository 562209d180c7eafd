"""Run the command line in this process, in an empty folder."""

import csv
import io
import json
import shlex
from typing import NamedTuple

import pytest

from betahat.cli import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        assert self.status == 0, self.err
        return list(csv.reader(io.StringIO(self.out, newline="")))

    @property
    def refusal(self):
        assert (self.status, self.out, self.err.count("Error: ")) == (1, "", 1)
        return self.err


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def betahat(line, stdin=None):
        if stdin is not None:
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return Outcome(run(shlex.split(line)), *capsys.readouterr())

    return betahat
