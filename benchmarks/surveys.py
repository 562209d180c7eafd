"""Fits to a stratified sample of clusters, against the survey package in R."""

from functools import partial

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks.harness import Peer, Race, workload
from benchmarks.in_r import timed_in_r

N_ROWS, N_STRATA = 500_000, 100
FORMULA = "y ~ " + " + ".join(f"x{place}" for place in range(10))


def survey_race(model: str, family: str) -> Race:
    rng = np.random.default_rng(0)
    x, unit = rng.normal(size=(10, N_ROWS)), rng.integers(4 * N_STRATA, size=N_ROWS)
    y = x.sum(axis=0) / 5 + rng.normal(size=4 * N_STRATA)[unit] / 3 + rng.logistic(size=N_ROWS)
    frame = pd.DataFrame(x.T).add_prefix("x")
    frame = frame.assign(y=y if model == "ols" else (y > 0) * 1, stratum=unit // 4, psu=unit)
    frame["w"] = rng.lognormal(5, 0.5, N_ROWS)
    design = "svydesign(~psu, strata = ~stratum, weights = ~w, data = d)"
    call = f"coef(summary(svyglm({FORMULA}, {design}, family = {family})))[, 1:2]"

    def ours() -> np.ndarray:
        fit = bh.fit(FORMULA, frame, model, sampling_weights="w", strata="stratum", cluster="psu")
        return np.append(fit.coef, fit.std_error)

    return Race(ours, [Peer("R's svyglm", timed_in_r(frame, "library(survey)", call), 5, 1e-4)])


for name, family in {"ols": "gaussian", "logit": "quasibinomial"}.items():
    workload("targets", f"Survey {name}, 500k x 10, 400 clusters in 100 strata")(
        partial(survey_race, name, family)
    )
