"""Ridge and lasso. Peers get the same penalties and folds, and stop at their default tolerance."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import betahat as bh
from benchmarks.data import make, predictors, stacked
from benchmarks.files import measure, parquet_copies
from benchmarks.harness import Peer, Race, Run, workload
from benchmarks.in_r import timed_in_r

target = partial(workload, "targets")


def with_folds(frame: pd.DataFrame) -> pd.DataFrame:
    """Put a column of ten folds first."""
    return pd.concat([pd.Series(np.arange(len(frame)) % 10, name="fold"), frame], axis=1)


def path_of(model: str, formula: str, data: object) -> np.ndarray:
    """Return the first 100 penalties of a default path, without paying for many folds."""
    return bh.fit(formula, data, model, folds=2).tuning()["penalty"].to_numpy()[:100]


def curve(model: str, formula: str, data: object, **options: object) -> np.ndarray:
    """Return the cross-validated errors along the default path, as far as its usual end."""
    fit = bh.fit(formula, data, model, folds="fold", **options)
    return fit.tuning()["estimate"].to_numpy()[:100]


def cv_glmnet(frame: pd.DataFrame, penalties: np.ndarray, options: str = "") -> Run:
    """Time cv.glmnet on a frame from `with_folds`, whose response is last."""
    setup = (
        "library(glmnet); x <- as.matrix(d[-c(1, ncol(d))]); "
        f"lambda <- exp(seq(log({penalties[0]}), log({penalties[-1]}), length.out = 100))"
    )
    call = f"cv.glmnet(x, d$y, lambda = lambda, foldid = d$fold + 1{options})$cvm"
    return timed_in_r(frame, setup, call)


@target("Lasso, 200k x 100, ten folds")
def _() -> Race:
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit
    from sklearn.preprocessing import scale

    made = make(200_000, 100)
    frame = with_folds(made.pandas(made.number()))
    penalties = path_of("lasso", "y ~ . - fold", frame)

    def lasso_cv() -> np.ndarray:
        search = LassoCV(alphas=penalties, cv=PredefinedSplit(frame["fold"]))
        return search.fit(scale(frame.iloc[:, 1:-1]), frame["y"]).mse_path_.mean(axis=1)

    return Race(
        partial(curve, "lasso", "y ~ .", frame),
        [
            Peer("scikit-learn LassoCV", lasso_cv, 20, 1e-3),
            Peer("R's cv.glmnet", cv_glmnet(frame, penalties), 20, 1e-3),
        ],
    )


@target("Ridge, 200k x 100, ten folds")
def _() -> Race:
    made = make(200_000, 100)
    frame = with_folds(made.pandas(made.number()))
    penalties = path_of("ridge", "y ~ . - fold", frame)
    return Race(
        partial(curve, "ridge", "y ~ .", frame),
        [Peer("R's cv.glmnet", cv_glmnet(frame, penalties, ", alpha = 0"), 20, 1e-3)],
    )


@target("Logistic lasso, 200k x 100, ten folds")
def _() -> Race:
    made = make(200_000, 100)
    frame = with_folds(made.pandas(made.event()))
    peer = cv_glmnet(frame, path_of("lasso", "y ~ . - fold", frame), ", family = 'binomial'")
    return Race(partial(curve, "lasso", "y ~ .", frame), [Peer("R's cv.glmnet", peer, 5, 1e-3)])


@target("Lasso, 500 x 10,000, ten folds")
def _() -> Race:
    made = make(500, 10_000)
    y = made.rng.standard_normal(20) @ made.scores[:20] + 2 * made.rng.standard_normal(500)
    frame = with_folds(made.pandas(y))
    data = {"x": frame.iloc[:, 1:-1].to_numpy(), "y": y, "fold": frame["fold"]}
    peer = cv_glmnet(frame, path_of("lasso", "y ~ x", data))
    return Race(partial(curve, "lasso", "y ~ x", data), [Peer("R's cv.glmnet", peer, 1, 1e-2)])


@target("Ridge logit, 250k rows, a factor of 4,000 levels")
def _() -> Race:
    from glum import GeneralizedLinearRegressor

    made = make(250_000, 10).with_factors(g=4_000)
    frame, penalty = made.pandas(made.event()), 1e-4
    # glum's penalty is on the columns as they are, so it is given each one's scale.
    scales = np.append(frame.iloc[:, :10].std(ddof=0), np.full(4_000, 0.5))

    def glum() -> np.ndarray:
        peer = GeneralizedLinearRegressor(
            family="binomial", alpha=penalty, l1_ratio=0, P2=scales**2
        )
        return stacked(peer.fit(predictors(frame), frame["y"]))[1:]

    return Race(
        lambda: bh.ridge("y ~ .", frame, penalty=penalty).coef[1:], [Peer("glum", glum, 3, 1e-2)]
    )


@target("Tuned Poisson ridge, 50k rows, a factor of 400 levels")
def _() -> Race:
    made = make(50_000, 10).with_factors(g=400)
    frame = with_folds(made.pandas(made.rng.poisson(np.exp(made.signal / 2))))
    setup = "library(glmnet); d$g <- factor(d$g)"
    call = (
        "min(cv.glmnet(sparse.model.matrix(y ~ 0 + . - fold, d), d$y, family = 'poisson', "
        "alpha = 0, foldid = d$fold + 1)$cvm)"
    )
    peer = timed_in_r(frame.assign(g=frame["g"].cat.codes), setup, call)
    # Each scales the levels in its own way, so only the least errors are compared.
    return Race(
        lambda: bh.ridge("y ~ .", frame, family="poisson", folds="fold").cv_error,
        [Peer("R's cv.glmnet", peer, 2, 0.03)],
    )


def documents(n_texts: int = 20_000) -> dict[str, Any]:
    """Make TF-IDF weights of texts of 100 words, from 50,000 of Zipf's frequencies."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rng, shape = np.random.default_rng(0), (n_texts, 50_000)
    frequencies = 1 / np.arange(10, shape[1] + 10)
    words = rng.choice(shape[1], 100 * shape[0], p=frequencies / frequencies.sum())
    cells = np.repeat(np.arange(shape[0], dtype=np.int32), 100), words.astype(np.int32)
    x = TfidfTransformer().fit_transform(sparse.csr_array((np.ones(len(words)), cells), shape))
    signal = x[:, rng.choice(3_000, 300)] @ rng.normal(0, 8, 300)
    return {
        "x": x,
        "y": signal + rng.standard_normal(shape[0]),
        "liked": signal + rng.logistic(size=shape[0]) > 0,
        "fold": np.arange(shape[0]) % 5,
    }


@workload("shapes", "Lasso of text, 20,000 x 50,000, five folds, 10 penalties")
def _() -> Race:
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    data, penalties = documents(), np.geomspace(3e-3, 1e-4, 10)
    peer = LassoCV(alphas=penalties, cv=PredefinedSplit(data["fold"]))
    return Race(
        partial(curve, "lasso", "y ~ x", data, penalty=penalties, standardize=False),
        [
            Peer(
                "scikit-learn LassoCV",
                lambda: peer.fit(data["x"], data["y"]).mse_path_.mean(axis=1),
                tolerance=1e-3,
            )
        ],
    )


@workload("shapes", "Ridge logit of text, 20,000 x 50,000")
def _() -> Race:
    from sklearn.linear_model import LogisticRegression

    data, peer = documents(), LogisticRegression(C=1, tol=1e-8, max_iter=1_000)
    return Race(
        lambda: bh.ridge("liked ~ x", data, penalty=1 / 20_000, standardize=False).coef,
        [Peer("scikit-learn", lambda: stacked(peer.fit(data["x"], data["liked"])), tolerance=1e-3)],
    )


def tuned_on_text(n_rows: int) -> Race:
    """Race the default searches, and compare their log losses on 2,000 further texts."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.metrics import log_loss

    data = documents(n_rows + 2_000)
    words = sparse.csr_array(data["x"])
    words = words[:, np.unique(words[:n_rows].indices)]  # the training texts' vocabulary
    x, new, (y, truth) = words[:n_rows], words[n_rows:], np.split(data["liked"], [n_rows])
    peer = LogisticRegressionCV(scoring="neg_log_loss", l1_ratios=[0], use_legacy_attributes=False)

    def ours() -> float:
        return log_loss(truth, bh.ridge("y ~ x", {"x": x, "y": y}).predict_proba({"x": new}))

    def theirs() -> float:
        return log_loss(truth, peer.fit(x, y).predict_proba(new))

    return Race(ours, [Peer("scikit-learn LogisticRegressionCV", theirs, 1, 0.03)])


target("Tuned ridge logit of text, 2,000 rows")(partial(tuned_on_text, 2_000))
target("Tuned ridge logit of text, 5,000 rows")(partial(tuned_on_text, 5_000))


@workload("memory", "Lasso, 10M rows of Parquet")
def _() -> list[str]:
    made = make(1_000_000, 20)
    folder = parquet_copies(made.polars(made.number()), 10)
    seconds, peak = measure("fit", "y ~ .", folder, "--model", "lasso")
    return [
        f"| `lasso` on 10M x 20 of Parquet, ten folds | {peak:.0f} MB; {seconds:.1f} s | 700 MB |"
    ]
