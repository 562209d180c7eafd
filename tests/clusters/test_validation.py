"""Evaluation and cross-validation on a cluster use the folds, and give the answers, of a frame."""

import pytest
from support import quietly

import betahat as bh


def on(*engines):
    return pytest.mark.parametrize("engine", engines, indirect=True)


@on("dask_cluster", "spark_classic")
def test_evaluation_and_cross_validation(engine, table):
    formula, frame = "b ~ x + z", engine.split(table)
    fit = bh.logit(formula, table)
    assert bh.evaluate(fit, frame).metrics == pytest.approx(bh.evaluate(fit, table).metrics)
    there, here = (bh.cross_validate(formula, rows, "lda", folds=2) for rows in (frame, table))
    assert there.metrics == pytest.approx(here.metrics)


@on("dask_cluster")
@pytest.mark.parametrize("formula", ["y ~ x + z", "b ~ x + z"])
@pytest.mark.parametrize(
    "options", [{}, {"groups": "g", "folds": 2}, {"time": "z"}, {"folds": "g"}]
)
def test_every_way_to_split(engine, table, formula, options):
    there, here = (bh.cross_validate(formula, x, **options) for x in (engine.split(table), table))
    assert there.metrics == pytest.approx(here.metrics)


@on("dask_cluster")
def test_leaving_one_out_comparing_and_curves(engine, table):
    def results(rows):
        compared = bh.compare("b ~ x + z", rows, ["logit", "qda"], folds=2)
        return [
            bh.cross_validate("y ~ x + g", rows, folds="loo").metrics["mse"],
            compared.threshold(cost_fn=3),
            *bh.flexibility("b ~ x + z", rows, "lda", shrinkage=[0, 1], folds=2).held_out,
            *bh.learning_curve("y ~ x", rows, sizes=[1], folds=2).training,
        ]

    with quietly():
        assert results(engine.split(table)) == pytest.approx(results(table))
