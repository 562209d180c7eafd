"""Solving many submodels together gives the tests and the search that refitting each one does."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import betahat as bh
from betahat.models import specs
from betahat.resampling.shortcuts.submodels import Submodels

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

TERMS = "x0 * g + x1 + x2 + x3 + x4 + x5"
MODELS = [
    ("event", "logit", {}),
    ("event", "glm", {"family": "binomial", "link": "probit", "counts": "n"}),
    ("count", "poisson", {}),
    ("size", "glm", {"family": "gamma", "weights": "n"}),
    ("grade", "ordinal", {}),
]


def made(n=800):
    rng = np.random.default_rng(3)
    x = rng.standard_t(4, (6, n)) + rng.normal(size=n)
    g = rng.integers(4, size=n)
    eta = np.array([0.5, -0.4, 0.08, 0.05, 0, 0]) @ x + g / 5
    event = rng.logistic(size=n) < eta
    return pl.DataFrame(
        {f"x{k}": x[k] + 10 * k for k in range(6)}
        | {
            "g": g.astype(str),
            "n": rng.integers(1, 4, n),
            "twice": 2 * x[1],
            "outlier": np.append(1e4 * (1 - 2 * event[0]), event[1:] + rng.normal(size=n - 1)),
            "tell": event & (np.arange(n) < 30),
            "event": event,
            "count": rng.poisson(np.exp(eta / 2)),
            "size": rng.gamma(2, np.exp(eta / 2)) * 1e-6,
            "grade": np.digitize(eta + rng.logistic(size=n), [-1, 0, 1]),
        }
    )


def both_ways(compute, monkeypatch):
    """Check that the shortcut changes nothing, and return the number of refits that it leaves."""
    refits, refit = [], specs.refit
    monkeypatch.setattr(specs, "refit", lambda *given: refits.append(1) or refit(*given))
    found, n_refits = compute(), len(refits)
    monkeypatch.setattr(Submodels, "of", lambda *given: None)
    assert_frame_equal(found, compute(), rel_tol=1e-8, abs_tol=1e-8)
    return n_refits


@pytest.mark.parametrize("kind", ["sequential", "II"])
@pytest.mark.parametrize(("response", "model", "options"), [*MODELS, ("grade", "multinomial", {})])
def test_anova(response, model, options, kind, monkeypatch):
    fit = bh.fit(f"{response} ~ {TERMS}", made(), model, **options)
    assert both_ways(lambda: bh.anova(fit, data=made(), kind=kind), monkeypatch) == 0


@pytest.mark.parametrize("start", [None, "1"])
@pytest.mark.parametrize(("response", "model", "options"), MODELS)
def test_selection(response, model, options, start, monkeypatch):
    def path():
        return bh.selection_path(f"{response} ~ {TERMS}", made(), model, start=start, **options)

    assert both_ways(lambda: path().tidy(), monkeypatch) == 1


@pytest.mark.parametrize("start", [None, "1"])
@pytest.mark.parametrize("term", ["twice", "outlier", "tell"])
def test_selection_with_an_aliased_extreme_or_separating_term(term, start, monkeypatch):
    formula = f"event ~ {TERMS} + {term}"
    both_ways(lambda: bh.selection_path(formula, made(), start=start).tidy(), monkeypatch)
