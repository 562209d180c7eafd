"""Check that betahat and its peers agree, then time them in turns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Run = Callable[[], Any]

# Seconds to spend on each contestant, and to let its idle threads stop spinning.
_BUDGET = 2.0
_SETTLE = 0.25


@dataclass(frozen=True)
class Peer:
    """Another way to the same answer."""

    name: str
    run: Run
    target: float | None = None  # the least ratio of its time to betahat's
    tolerance: float = 1e-6  # on the largest difference, relative to the largest value


@dataclass(frozen=True)
class Race:
    """betahat's call and its peers'. Each returns the numbers to compare."""

    ours: Run
    peers: Sequence[Peer]


class Timed(NamedTuple):
    """The result of a contestant that times itself, leaving out its start-up."""

    seconds: float
    result: Any


WORKLOADS: dict[str, tuple[str, Callable[[], Any]]] = {}


def workload(group: str, name: str) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    """Register a function that sets up a `Race`, or measures something and returns a table row."""

    def register(setup: Callable[[], Any]) -> Callable[[], Any]:
        WORKLOADS[name] = group, setup
        return setup

    return register


def timed(run: Run) -> tuple[float, Any]:
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = run()
    return result if isinstance(result, Timed) else (time.perf_counter() - start, result)


def best_time(run: Run, first: float) -> float:
    """Return the best of repeated calls; one that took over three seconds is not repeated."""
    if first > 3:
        return first
    time.sleep(_SETTLE)
    return min(timed(run)[0] for _ in range(int(np.clip(_BUDGET / 2 / first, 1, 300))))


def duration(seconds: float) -> str:
    """Write a time in milliseconds."""
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.01 else f"{seconds * 1e3:.2f}"


def require_agreement(name: str, peer: str, ours: Any, theirs: Any, tolerance: float) -> None:
    """Stop the run if a peer's numbers are not betahat's; see `Peer.tolerance`."""
    ours, theirs = (np.ravel(np.asarray(answer, float)) for answer in (ours, theirs))
    gap = np.abs(theirs - ours).max() / np.abs(ours).max()
    if not gap <= tolerance:
        raise SystemExit(f"{name}: {peer} differs from betahat by {gap:.2g}")


def run_race(name: str, race: Race) -> list[str]:
    """Return a Markdown row for each peer. A peer that disagrees stops the run."""
    runs = [race.ours, *(peer.run for peer in race.peers)]
    times, answers = map(list, zip(*map(timed, runs), strict=True))
    for peer, answer in zip(race.peers, answers[1:], strict=True):
        require_agreement(name, peer.name, answers[0], answer, peer.tolerance)
    # Two rounds, so that a slow spell of the machine does not fall on one contestant alone.
    for _ in range(2):
        times = [min(best, best_time(run, best)) for run, best in zip(runs, times, strict=True)]
    rows = []
    for peer, seconds in zip(race.peers, times[1:], strict=True):
        ratio = seconds / times[0]
        target = (
            f"{peer.target:g}x{'' if ratio >= peer.target else ', missed'}" if peer.target else ""
        )
        cells = [name, duration(times[0]), peer.name, duration(seconds), f"{ratio:.2f}x", target]
        rows.append(f"| {' | '.join(cells)} |")
    return rows
