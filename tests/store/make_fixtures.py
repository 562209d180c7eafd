"""Save one model of each kind, with what it predicts and reports, for every later release to open.

python tests/store/make_fixtures.py            adds what the current format version lacks
python tests/store/make_fixtures.py --replace  starts again; only for an unreleased version
"""

import json
import shutil
import sys
import warnings
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import betahat as bh
from betahat.base import tuning
from betahat.models.registry import MODELS
from betahat.store.model_file import codec_of
from betahat.store.upgrades import VERSION

SAVED = Path(__file__).parent / "saved"

NEW_ROWS = {
    "x": [0.5, -1.25, 2.0, None, 0.0],
    "z": [1.5, 2.0, 0.75, 1.0, 2.5],
    "twice": [1.0, -2.5, 4.0, 0.0, 7.0],  # the last row breaks the dependency on x
    "n": [1, 2, 3, 4, 2],
    "g": ["a", "Zürich", "c", "a", "f"],
    "flag": [True, False, True, False, False],
}

CASES = {
    "ols": ("y ~ x * g + flag", "ols", {}),
    "ols_aliased": ("y ~ x + twice + z", "ols", {}),
    "ols_spline": ("y ~ ns(x, 3) + bs(z, df=4) + offset(z/2)", "ols", {"weights": "z"}),
    "ols_poly": ('y ~ poly(scale(x), 2) + I(z - mean(z)) + C(g, ref="c")', "ols", {"vcov": "HC3"}),
    "ols_clustered": ("y ~ x + z", "ols", {"cluster": "g", "counts": "n"}),
    "ols_survey": ("y ~ x", "ols", {"sampling_weights": "z", "strata": "flag", "cluster": "g"}),
    "ols_no_intercept": ("y ~ 0 + g + x", "ols", {"vcov": "HC1"}),
    "ols_of_classes": ("won ~ x + z", "ols", {}),
    "ols_absorbed": ("y ~ x + twice | g + flag:n", "ols", {"cluster": ["g", "n"]}),
    "ols_series": ("y ~ x", "ols", {"vcov": "HAC", "lags": 2}),
    "logit_absorbed": ("won ~ x + z | g + n", "logit", {}),
    "logit_conditional": ("won ~ x + z | g", "logit", {}),
    "poisson_absorbed_separated": ("I(hits * flag) ~ x + flag | g", "poisson", {}),
    "ols_levels": ("y ~ x + g + z", "ols", {}),  # saved as a large factor would be
    "ols_imputed": ("y ~ x + g + cut(z, c(1, 2, 3))", "ols", {"impute": True, "lump": 11}),
    "iv": ("y ~ x | g | z ~ n + flag", "iv", {"vcov": "HC1"}),  # whose instruments are weak
    "robust": ("y ~ x + g", "robust", {"psi": "bisquare"}),
    "quantile": ("y ~ x + g", "quantile", {"tau": 0.4, "weights": "z"}),
    "quantile_several": ("y ~ x + C(n, contr.poly)", "quantile", {"tau": [0.25, 0.75]}),
    "ols_by": ("y ~ x + z", "ols", {"by": "g", "vcov": "HC1"}),
    "logit_by": ("rare ~ x", "logit", {"by": ["g", "flag"]}),  # some are separated, or fail
    "logit_recalibrated": ("won ~ x + z", "logit", {}),
    "logit": ("won ~ x + log(z)", "logit", {"positive": "no"}),
    "logit_thresholded": ("won ~ x + flag", "logit", {"threshold": 0.2}),
    "logit_separated": ("rare ~ x + g", "logit", {}),
    "logit_firth": ("rare ~ x + g", "logit", {"firth": True}),
    "logit_trials": ("hits ~ x", "logit", {"trials": "n"}),
    "logit_counted": ("won ~ x + twice + offset(z/2)", "logit", {"counts": "n"}),
    "logit_hc3": ("won ~ x", "logit", {"vcov": "HC3"}),
    "multinomial": ("kind ~ x + flag", "multinomial", {"baseline": 2}),
    "multinomial_separated": ("g ~ I(g == 'a') + x", "multinomial", {}),
    "multinomial_clustered": ("kind ~ x", "multinomial", {"weights": "z", "cluster": "g"}),
    "ordinal": ("kind ~ x + flag", "ordinal", {"link": "probit", "order": [3, 2, 1]}),
    "poisson": ("hits ~ x + offset(log(n))", "poisson", {"vcov": "HC0"}),
    "glm": ("z ~ x + g", "glm", {"family": "gamma", "weights": "n"}),
    "glm_probit": ("won ~ x", "glm", {"family": "binomial", "link": "probit"}),
    "glm_negative_binomial": ("I(hits^2) ~ x", "glm", {"family": "negative_binomial"}),
    "mixed": ("y ~ x + (z | g) + (1 | n)", "mixed", {"weights": "z"}),
    "mixed_nested": ("y ~ x + (x || g) + (1 | g:flag)", "mixed", {"method": "ML"}),
    "mixed_binomial": ("won ~ x + (1 | g)", "mixed", {"family": "binomial"}),
    "gam": ("y ~ s(x, k=5, by=flag) + flag + s(z, k=6, cyclic=TRUE)", "gam", {"weights": "z"}),
    "gam_logit": ("won ~ z + s(x) + (1 | g)", "gam", {"family": "binomial"}),
    "ridge": ("y ~ x + twice + g", "ridge", {"weights": "z", "unpenalized": "x"}),
    "lasso": ("won ~ x + z + flag", "lasso", {"penalty": [0.1, 0.01], "positive": "no"}),
    "lasso_poisson": ("hits ~ x + offset(log(n))", "lasso", {"penalty": 0.01}),
    "elastic_net": ("kind ~ x + g", "elastic_net", {"family": "multinomial", "penalty": 0.02}),
    "lda": ("kind ~ x + twice + z", "lda", {"priors": {1: 0.2, 2: 0.3, 3: 0.5}}),
    "qda": ("won ~ x + z", "qda", {"shrinkage": 0.1}),
    "naive_bayes": ("kind ~ x + g", "naive_bayes", {}),
    "knn": ("won ~ x + z + g", "knn", {"k": 3}),
    "knn_tuned": ("won ~ x + z", "knn", {"k": [1, 3, 5], "folds": 3}),
    "knn_regression": ("y ~ x + flag", "knn_regression", {"standardize": False}),
}


def training_rows(n=60):
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=n), rng.uniform(0.5, 3, n)
    g = np.resize(["a", "Zürich", "c", "d", "e", "f"], n)
    trials = rng.integers(1, 5, n)
    return {
        "x": x,
        "z": z,
        "twice": 2 * x,
        "g": g,
        "flag": rng.random(n) < 0.5,
        "n": trials,
        "y": 1 + x - z + rng.normal(size=n),
        "won": np.where(x + rng.logistic(size=n) > 0, "yes", "no"),
        "rare": (rng.random(n) < 0.5) & (g != "c"),
        "hits": rng.binomial(trials, 0.4),
        "kind": np.digitize(x + rng.normal(size=n), [-0.5, 0.5]) + 1,
    }


@cache
def fitted(name):
    formula, model, options = CASES[name]
    keywords = {key: value for key, value in options.items() if key != "threshold"}
    fewest = 5 if name == "ols_levels" else tuning.ELIMINATED_LEVELS
    with (
        warnings.catch_warnings(action="ignore", category=bh.BetahatWarning),
        patch.object(tuning, "ELIMINATED_LEVELS", fewest),
    ):
        fit = bh.fit(formula, training_rows(), model, **keywords)
        if name.endswith("recalibrated"):
            fit = fit.recalibrate(training_rows(40))
    return fit.with_threshold(options["threshold"]) if "threshold" in options else fit


def results(fit):
    """List what users can ask of a fit, in documented calls only."""
    rows = training_rows()
    shuffled = rows | {"x": rows["x"][::-1], "twice": rows["twice"][::-1]}
    numbers = {name: np.asarray(values)[:5] for name, values in rows.items()}
    return {
        "glance": fit.glance,
        "tidy": fit.tidy,
        "predict": lambda: fit.predict(NEW_ROWS),
        "predict_proba": lambda: fit.predict_proba(NEW_ROWS),
        "interval": lambda: fit.predict_interval(NEW_ROWS),
        "confidence": lambda: fit.predict_interval(NEW_ROWS, "confidence"),
        "augment": lambda: fit.augment(pl.DataFrame(rows)).drop(*rows),
        "augment_shuffled": lambda: fit.augment(pl.DataFrame(shuffled)).drop(*rows).head(5),
        "vcov": lambda: fit.vcov,
        "test": lambda: [fit.test(f"{fit.terms[:2][-1]} = 0.25").statistic],
        "anova": lambda: bh.anova(fit, data=rows),
        "anova_II": lambda: bh.anova(fit, data=rows, kind="II"),
        "vif": lambda: bh.vif(fit),
        "profile": lambda: bh.profile_intervals(fit, rows, terms=fit.terms[:2][-1]),
        "variances": lambda: fit.variances().drop("correlations"),
        "random_effects": lambda: fit.random_effects(),
        "tuning": lambda: fit.tuning(),
        "path": lambda: fit.path().tail(20),
        "history": lambda: fit.history,
        "boundary": lambda: fit.boundary(),
        "neighbors": lambda: fit.neighbors(numbers),
    }


def figures(fit):
    """Return the `results` that a fit has, as lists by name."""
    found = {}
    for name, compute in results(fit).items():
        with warnings.catch_warnings(action="ignore", category=bh.BetahatWarning):
            try:
                result = compute()
            except (AttributeError, bh.BetahatError):
                continue
        if isinstance(result, pl.DataFrame):
            found |= {f"{name}.{column.name}": column.to_list() for column in result}
        else:
            found[name] = np.ravel(result).tolist()
    return found


def stored_fields(model):
    return json.loads(json.dumps(codec_of(model).outline))


def main():
    folder = SAVED / f"v{VERSION}"
    if "--replace" in sys.argv:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for model in MODELS:
        if not (path := folder / f"{model}.fields.json").exists():
            path.write_text(json.dumps(stored_fields(model)) + "\n")
    for name in CASES:
        if not (path := folder / f"{name}.model.json").exists():
            bh.save(fitted(name), path)
        if not (answers := folder / f"{name}.expected.json").exists():
            answers.write_text(json.dumps(figures(bh.load(path))) + "\n")


if __name__ == "__main__":
    main()
