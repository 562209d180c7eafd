"""The made-up rows of a draw."""

from functools import lru_cache

import numpy as np
import polars as pl
from invariance.models import FIRST_STAGES, OWN_TERMS, is_penalized
from scipy.special import expit

N_ROWS, N_NEW = 300, 24
LUMP = 40  # rows: more than a rare level has, with its counts, and fewer than any other
RARE = ("p", "q", "r")
CLASSES = {"two": ("no", "yes"), "three": ("high", "low", "mid")}
MISSING_CODE = -999
MATRIX = ("m1", "m2", "m3")


def has_wide_cells(draw):
    """Whether a penalised model crosses `g` with `shop`, and a new row is in their empty cell."""
    return draw.quirk == "empty cell" and is_penalized(draw.model)


@lru_cache(maxsize=1)  # for the second run
def table(draw):
    """Return the training rows and some new ones. Every response depends on every factor."""
    rng, n = np.random.default_rng(draw.seed), N_ROWS + N_NEW

    def levels(count):
        return np.r_[rng.permutation(N_ROWS) % count, rng.integers(count, size=N_NEW)]

    def named(prefix, codes):
        return np.array([f"{prefix}{code:02}" for code in codes])

    g, h, firm, period, unit, team = map(levels, (3, 2, 5, 4, 25, 30))
    if draw.quirk == "empty cell":
        h[g == 2] = 0
    x = rng.normal(size=n) + 0.2 * g
    z = 0.3 * x + rng.normal(size=n)
    eta = 0.4 * x - 0.3 * z + 0.3 * (g - 1) + 0.2 * h + 0.1 * (firm - period) + 0.01 * unit - 0.3
    apart = np.random.default_rng([draw.seed, 1])
    t = apart.uniform(-2, 2, n)
    if draw.model in OWN_TERMS:
        eta += 0.6 * (np.sin(2 * t) + apart.normal(size=30)[team])
        eta += 0.4 * t * apart.normal(size=30)[team] * (draw.model == "mixed slopes")
    if has_wide_cells(draw):
        eta += apart.normal(size=(3, 5))[g, firm]
    staged = {}
    if draw.model in FIRST_STAGES:
        offer, near, shared = apart.normal(size=(3, n))
        staged = {"offer": offer, "near": near, "price": t + apart.normal(size=n)}
        staged["dose"] = offer + 0.2 * near + shared + 0.3 * x
        eta += 0.5 * staged["dose"] + shared
    if draw.quirk == "steep":  # so that some means round to 0 or 1
        eta *= 5
    elif draw.quirk == "skewed":  # so that a few rows have most of the leverage
        x = np.exp(1.5 * x)
    trials = rng.integers(1, 5, n)
    has_events = (g != 2) | (draw.quirk != "separated")
    grade = np.digitize(eta + rng.logistic(size=n), [-0.7, 0.7])
    labels = np.array(["a", "b", "c"])[g]
    if draw.lump:
        labels[:36] = np.resize(RARE, 36)
        labels[-2:] = RARE[:2]
    rows = pl.DataFrame(
        {
            "id": np.arange(n),
            "x": x,
            "z": z,
            "t": t,
            **staged,
            "twice": 2 * x,
            "size": rng.uniform(1, 5, n),
            "exposure": rng.uniform(-0.3, 0.3, n),
            "m1": rng.random(n) * (rng.random(n) < 0.3),
            "m2": 1.0 * (rng.random(n) < 0.3),
            "m3": rng.normal(size=n),
            "g": labels,
            "h": np.array(["u", "v"])[h],
            "site": named("s", levels(7)),
            "firm": named("f", firm),
            "period": named("t", period),
            "unit": named("u", unit),
            "team": named("c", team),
            "region": named("r", levels(20)),
            "fold": levels(4),
            "w": rng.uniform(0.5, 2, n),
            "k": rng.integers(1, 4, n),
            "trials": trials,
            "y": eta + rng.standard_t(6, n),
            "amount": rng.gamma(20, np.exp(eta / 2) / 20),
            "events": rng.poisson(rng.gamma(3, np.exp(1 + eta.clip(max=8)) / 3)) * has_events,
            "successes": rng.binomial(trials, expit(eta)) * has_events,
            "two": np.where((rng.random(n) < expit(eta)) & has_events, "yes", "no"),
            "three": np.array(["low", "mid", "high"])[grade * has_events],
        }
    )
    if has_wide_cells(draw):
        shop, labels = np.where((labels == "a") & (firm == 0), 1, firm), labels.copy()
        shop[N_ROWS], labels[N_ROWS] = 0, "a"
        rows = rows.with_columns(g=labels, shop=named("o", shop))
    if draw.gaps != "none":
        shares = {("x", "twice"): 0.12, ("g",): 0.1, ("y", "two"): 0.02, ("firm",): 0.01}
        # `impute` fills gaps in a term but not in an absorbed factor; pandas makes floats of ids.
        if draw.absorbed == "indicators" or draw.labels == "long ids":
            del shares[("firm",)]
        for names, share in shares.items():
            kept = pl.Series(rng.random(n) > share)
            rows = rows.with_columns(pl.when(kept).then(name).alias(name) for name in names)
    return rows[: 100 if draw.verb == "leave one out" else N_ROWS], rows[N_ROWS:]


def untidy(rows):
    """Write gaps as a code, and put spaces around every other label."""
    rows = rows.select(pl.all().fill_null(MISSING_CODE))
    return rows.with_columns(
        pl.when(pl.col("id") % 2 == 0).then(" " + pl.col(name) + " ").otherwise(name).alias(name)
        for name, dtype in rows.schema.items()
        if dtype == pl.String
    )
