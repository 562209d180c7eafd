"""On a terminal, slow work shows a bar, and quick work shows nothing."""

import io
import sys
import time

import pytest

import betahat as bh
from betahat.base import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(monkeypatch, delay):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    return sys.stderr


def test_a_bar_shows_before_the_first_item_is_done(monkeypatch):
    terminal, due = on_a_terminal(monkeypatch, 0), time.monotonic() + 30
    for _ in progress.track([0], 1, "Waiting"):
        while "Waiting" not in terminal.getvalue():
            assert time.monotonic() < due
            time.sleep(0.01)


def test_quick_work_shows_nothing_and_frees_the_bar(monkeypatch):
    terminal = on_a_terminal(monkeypatch, 60)
    for _ in progress.track(range(3), 3, "Counting"):
        break
    assert not terminal.getvalue()
    assert not progress._bar_in_use.locked()


@pytest.mark.parametrize(
    ("description", "call"),
    [
        ("Profiling", bh.profile_intervals),
        ("Fitting terms alone", bh.confounding),
        ("Refitting", lambda fit, data: bh.anova(fit, data=data)),
        ("Trying penalties", lambda fit, data: bh.lasso(fit.formula, data, penalty=[1, 0.1])),
    ],
)
def test_a_run_of_fits_has_a_bar(description, call, monkeypatch):
    fit, shown = bh.poisson("cylinders ~ weight + year", "example:auto"), []
    on_a_terminal(monkeypatch, 0)
    monkeypatch.setattr(progress, "_show", lambda name, *rest: shown.append(name))
    call(fit, "example:auto")
    assert description in shown
