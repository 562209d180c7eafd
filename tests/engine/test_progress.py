"""On a terminal or in a notebook, slow work shows a bar, and quick work shows nothing."""

import io
import sys
import time
from types import SimpleNamespace

import pytest

import betahat as bh
from betahat.base import progress
from betahat.cli.process import run


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(monkeypatch, delay):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    return sys.stderr


def wait_for(text, terminal):
    due = time.monotonic() + 30
    while text not in terminal.getvalue():
        assert time.monotonic() < due
        time.sleep(0.01)


def watched(monkeypatch):
    """Return a list that gains the description of all work that would be shown, were it slow."""
    on_a_terminal(monkeypatch, 60)
    shown = []

    def start():
        shown.extend(work.description for work in progress._running.values())

    monkeypatch.setattr(progress, "_start_watching", start)
    return shown


def test_a_bar_shows_before_the_first_item_is_done(monkeypatch):
    terminal = on_a_terminal(monkeypatch, 0)
    for _ in progress.track([0], 1, "Waiting"):
        wait_for("Waiting", terminal)


def test_quick_work_shows_nothing_and_frees_the_bar(monkeypatch):
    terminal = on_a_terminal(monkeypatch, 60)
    for _ in progress.track(range(3), 3, "Counting"):
        break
    assert not terminal.getvalue()
    assert not progress._running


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
    fit = bh.poisson("cylinders ~ weight + year", "example:auto")
    shown = watched(monkeypatch)
    call(fit, "example:auto")
    assert description in shown


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("mixed", "mpg ~ weight + (1 | year)", {}),
        ("gam", "mpg ~ s(weight)", {}),
        ("quantile", "mpg ~ weight", {}),
        ("ols", "mpg ~ weight", {"by": "year"}),
        ("select", "mpg ~ weight + year", {"direction": "exhaustive"}),
        ("cross_validate", "mpg ~ weight", {}),
    ],
)
def test_a_call_with_no_loop_to_count_has_a_bar(name, formula, options, monkeypatch):
    shown = watched(monkeypatch)
    getattr(bh, name)(formula, "example:auto", **options)
    assert shown[0] == f"Running {name}"
    assert not progress._running


def test_a_command_has_a_bar(monkeypatch):
    shown = watched(monkeypatch)
    assert run(["fit", "mpg ~ s(weight)", "example:auto"]) == 0
    assert any(description.startswith("Running") for description in shown)


def test_the_bar_of_a_call_counts_a_loop_and_is_gone_after_an_error(monkeypatch):
    terminal = on_a_terminal(monkeypatch, 0)
    monkeypatch.setattr(progress, "CALL_DELAY_SECONDS", 0)

    def work():
        with progress.calling("outer"), progress.calling("inner"):
            wait_for("Running outer", terminal)
            for item in progress.track(range(2), 2, "Counting"):
                wait_for(f"{50 * item}%", terminal)
            terminal.truncate(terminal.seek(0))
            wait_for("Running outer", terminal)
            raise KeyError

    with pytest.raises(KeyError):
        work()
    assert sys.stderr is terminal  # which the bar replaces while it shows
    assert "inner" not in terminal.getvalue()


def in_ipython(monkeypatch, **shell):
    """Return a list that gains all that is displayed, and a text to wait on."""
    sent, text = [], io.StringIO()

    def publish(data, *, transient, update):
        sent.append((data, transient["display_id"], update))
        text.write(data.get("text/html", ""))

    shell = SimpleNamespace(display_pub=SimpleNamespace(publish=publish), **shell)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    return sent, text


def test_a_notebook_shows_one_bar_and_then_empties_it(monkeypatch):
    sent, text = in_ipython(monkeypatch, kernel=object())
    for item in progress.track(range(2), 2, "Counting <b>"):
        wait_for(f'Counting &lt;b&gt; <progress value="{item / 2:.2f}">', text)
    data, places, updates = zip(*sent, strict=True)
    assert len(set(places)) == 1
    assert updates == (False, *[True] * (len(sent) - 1))
    assert data[-1] == {}
    assert not sys.stderr.getvalue()


def test_an_interrupted_call_ends_the_bar_of_a_loop_that_is_still_held(monkeypatch):
    sent, text = in_ipython(monkeypatch, kernel=object())
    steps = progress.track(range(2), 2, "Repeats")
    with pytest.raises(KeyboardInterrupt), progress.calling("cross_validate"):
        for _ in steps:
            wait_for("Repeats", text)
            raise KeyboardInterrupt
    assert sent[-1][0] == {}
    assert not progress._running


def test_ipython_without_a_notebook_or_a_terminal_shows_nothing(monkeypatch):
    in_ipython(monkeypatch)
    for _ in progress.track([0], 1, "Waiting"):
        assert not progress._running
