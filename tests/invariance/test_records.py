"""A record scored alone, as by a service, gets what it gets in a file or in a frame."""

import numpy as np
import polars as pl
import pytest
from invariance import draws, models, runs
from numpy.testing import assert_allclose

_UNTIDY = draws.PLAIN._replace(verb="predict", untidy=True, saved=True, source_for="fitting")
DRAWS = [
    _UNTIDY._replace(model=model, gaps=gaps, lump=lump)
    for model in models.VARIANTS
    for gaps, lump in [("dropped", False), ("imputed", True)]
]


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(draw, marks=[pytest.mark.slow] * (" " in draw.model or not draw.lump))
        for draw in filter(draws.is_possible, DRAWS)
    ],
    ids=draws.describe,
)
def test_one_record_at_a_time(draw, tmp_path):
    run = runs.Run(draw, True, tmp_path, None)
    fit, frame = run.fit, run.new.head(12)
    score = getattr(fit, "predict_proba", fit.predict)
    frame.write_csv(path := tmp_path / "new.csv")
    expected = score(path)
    assert np.isfinite(expected).any()
    alone = np.concatenate([score([record]) for record in frame.to_dicts()])
    for scores in (alone, score(frame), score(pl.DataFrame(fit.augment(path)))):
        assert_allclose(scores, expected, rtol=1e-9, atol=1e-12)
