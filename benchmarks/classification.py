"""The other classifiers, and AUC."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.data import estimates, make, predictors
from benchmarks.harness import Peer, Race, Run, workload

target = partial(workload, "targets")


def multinomial_race(n_rows: int, n_columns: int, n_classes: int, goal: float | None) -> Race:
    """Race a multinomial fit, comparing the first rows' probabilities."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    made = make(n_rows, n_columns)
    frame = made.pandas(made.classes(n_classes))
    head = predictors(frame)[:100]

    def ours() -> np.ndarray:
        fit = bh.multinomial("y ~ .", frame)
        estimates(fit)
        return fit.predict_proba(head)

    def lbfgs() -> np.ndarray:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=np.inf))
        return model.fit(predictors(frame), frame["y"]).predict_proba(head)

    return Race(ours, [Peer("scikit-learn scaler + lbfgs (inexact)", lbfgs, goal, 1e-2)])


def generative_race(model: str, shape: tuple[int, int, int], goal: float | None = None) -> Race:
    """Race the fit of LDA, QDA or naive Bayes on (rows, columns, classes)."""
    from sklearn.discriminant_analysis import (
        LinearDiscriminantAnalysis,
        QuadraticDiscriminantAnalysis,
    )
    from sklearn.naive_bayes import GaussianNB

    made = make(*shape[:2])
    frame = made.pandas(made.classes(shape[2]))
    head = predictors(frame)[:100]
    estimator = {
        "lda": LinearDiscriminantAnalysis(solver="lsqr"),
        "qda": QuadraticDiscriminantAnalysis(solver="eigen"),
        "naive_bayes": GaussianNB(var_smoothing=0),
    }[model]

    def peer() -> np.ndarray:
        return estimator.fit(predictors(frame), frame["y"]).predict_proba(head)

    # scikit-learn divides by n where R divides by the degrees of freedom.
    return Race(
        lambda: bh.fit("y ~ .", frame, model).predict_proba(head),
        [Peer("scikit-learn", peer, goal, 2e-3)],
    )


target("Multinomial 1M x 50, 5 classes")(partial(multinomial_race, 1_000_000, 50, 5, 3))
target("LDA 1M x 50, 5 classes")(partial(generative_race, "lda", (1_000_000, 50, 5), 6))
target("QDA, the same: fit")(partial(generative_race, "qda", (1_000_000, 50, 5), 3))


@target("QDA, the same: probabilities")
def qda_probabilities() -> Race:
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

    made = make(1_000_000, 50)
    frame = made.pandas(made.classes(5))
    fit, x = bh.qda("y ~ .", frame), predictors(frame)
    theirs = QuadraticDiscriminantAnalysis(solver="eigen").fit(x, frame["y"])
    peer = Peer("scikit-learn", lambda: theirs.predict_proba(x), 4, 2e-3)
    return Race(lambda: fit.predict_proba(x), [peer])


target("QDA 1.1M x 44, 4 classes: fit")(partial(generative_race, "qda", (1_100_000, 44, 4), 3))


@target("AUC, 10M scores")
def auc() -> Race:
    from rapidstats.metrics import roc_auc

    made = make(10_000_000, 1)
    truth, score = pl.Series(made.event()), pl.Series(made.signal)
    peer = Peer("rapidstats", lambda: roc_auc(truth, score), 4, 1e-9)
    return Race(lambda: bh.roc(truth, score).auc, [peer])


def neighbour_race(n_rows: int, n_columns: int, n_queries: int) -> tuple[Run, Callable]:
    """Return betahat's call, and one that standardises and votes around a peer's search."""
    made = make(n_rows + n_queries, n_columns)
    frame = made.pandas(made.event())
    train, new = frame[:n_rows], predictors(frame)[n_rows:]

    def around(search) -> np.ndarray:
        x = predictors(train).to_numpy()
        mean, scale = x.mean(axis=0), x.std(axis=0)
        points, queries = (np.subtract(a, mean, order="C") / scale for a in (x, new.to_numpy()))
        return train["y"].to_numpy()[search(points, queries)].mean()

    return lambda: bh.knn("y ~ .", train).predict_proba(new)[:, 1].mean(), around


@target("KNN 100k x 32, 10k queries")
def knn_wide() -> Race:
    import faiss
    from sklearnex.neighbors import NearestNeighbors

    ours, around = neighbour_race(100_000, 32, 10_000)

    def intelex(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
        model = NearestNeighbors(n_neighbors=5, algorithm="brute").fit(points)
        return model.kneighbors(queries, return_distance=False)

    def flat(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
        return faiss.knn(queries.astype(np.float32), points.astype(np.float32), 5)[1]

    return Race(
        ours,
        [
            Peer("scikit-learn-intelex", partial(around, intelex), 2, 1e-9),
            Peer("faiss (float32)", partial(around, flat), 2, 1e-3),
        ],
    )


@target("KNN 500k x 4, 100k queries")
def knn_narrow() -> Race:
    from pykdtree.kdtree import KDTree

    ours, around = neighbour_race(500_000, 4, 100_000)
    search = partial(around, lambda points, queries: KDTree(points).query(queries, k=5)[1])
    return Race(ours, [Peer("pykdtree", search, 1.2, 1e-9)])
