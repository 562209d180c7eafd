"""One answer by every route: no answer changes under what must not change it."""

import pytest
from invariance import draws, probes, runs, sizes, verb_table

from betahat.base import tuning

# Spark's draws are in tests/clusters, beside the session that they share.
DRAWS = [draw for draw in draws.covering() if draw.source != "spark"]
# Cancellation far from zero, which few draws show.
DRAWS += [
    draws.PLAIN._replace(origin=True, **features)
    for features in (
        {"seed": 315, "verb": "check", "terms": "sparse", "gaps": "dropped", "units": True},
        {"seed": 569, "verb": "marginal_effects", "terms": "nested", "absorbed": "short"},
    )
]
# A lasso's equal minima, which differ in an empty cell.
DRAWS += [
    draws.PLAIN._replace(
        seed=seed,
        model=model,
        verb="predict",
        quirk="empty cell",
        labels="text",
        sizes="all shrunk",
    )
    for seed in (8, 12, 20)
    for model in ("lasso", "lasso binomial")
]
# An interval that ends near zero, which magnifies the rounding in a differenced Hessian.
DRAWS += [
    draws.PLAIN._replace(model="mixed poisson", verb="marginal_effects", quirk="steep", **features)
    for features in (
        {"seed": 701542, "units": True, "sizes": "all shrunk"},
        {"seed": 707009, "coding": "baseline"},
    )
]
# What only the separated rows feel: a new row's prediction, and the start of Firth's search.
DRAWS += [
    draws.PLAIN._replace(quirk="separated", coding="baseline", **features)
    for features in (
        {"seed": 803361, "model": "logit", "verb": "by group", "terms": "many levels"},
        {"seed": 802065, "model": "logit firth", "terms": "slopes", "weights": "trials"},
    )
]
# A search whose secants stall it, as a penalty heads for infinity.
DRAWS.append(
    draws.PLAIN._replace(
        seed=707871,
        model="gam random",
        offset=True,
        gaps="dropped",
        quirk="empty cell",
        sizes="all shrunk",
    )
)


@pytest.mark.parametrize(
    "draw",
    [pytest.param(draw, marks=[pytest.mark.slow] * bool(draw.seed % 4)) for draw in DRAWS],
    ids=draws.describe,
)
def test_both_runs_give_one_answer(draw, tmp_path):
    runs.require_one_answer(draw, tmp_path)


def test_every_pair_of_features_meets():
    assert not draws.uncovered(draws.covering())
    values = {(name, x) for name, each in draws.FEATURES.items() for x in each}
    assert values == {value for pair in draws.possible_pairs() for value in pair}


def test_every_size_is_shrunk_or_kept_for_a_reason():
    usual = {name: value for name, value in vars(tuning).items() if name.isupper()}
    assert sorted([*sizes.SHRUNK, *sizes.KEPT]) == sorted(usual), "See invariance/sizes.py."
    assert [name for name, value in sizes.SHRUNK.items() if value >= usual[name]] == []


@pytest.mark.parametrize("row", probes.ROWS)
def test_a_model_answers_the_verbs_that_the_table_lists(row, tmp_path):
    assert probes.cells(row, tmp_path) == verb_table.expected().get(row), (
        "If that is meant, run `python -m invariance --table` in tests."
    )
