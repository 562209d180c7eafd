"""A draw is a study, and a way of running it again that must not change its answer."""

from functools import cache
from itertools import combinations, product
from random import Random
from typing import NamedTuple

from invariance import models, verb_table
from invariance.verbs import VERBS

from betahat.formula import ABSORBING

# {g} and {h} are factors of three and two levels. `z` is always a term of its own.
TERMS = {
    "plain": "x + z + {g}",
    "slopes": "x * {g} + z",
    "cells": "{g} * {h} + x + z",
    "nested": "{g} / x + z",
    "no intercept": "0 + {g} + x + z",
    "square": "x + I(x^2) + z + {g}",
    "poly": "poly(x, 2) + z + {g} + {h}",
    "spline": "ns(x, 3) + z + {g}",
    "transforms": "log(size) + cut(x, 2) + z + {g}",
    "many levels": "x + z + {g} + {site}",
    "sparse": "x + z + {g} + matrix",  # dense at first, and sparse when run again
}

# The first value of each is the plainest.
FEATURES = {
    "model": tuple(models.VARIANTS),
    "verb": tuple(VERBS),
    "terms": tuple(TERMS),
    "offset": (False, True),
    "absorbed": ("none", "one", "two", "short", "indicators"),
    "weights": ("none", "weights", "trials", "sampling_weights"),
    "counts": ("none", "column", "repeated"),
    "errors": ("classical", "HC1", "HC3", "cluster", "two-way", "jackknife", "strata", "survey"),
    "gaps": ("none", "dropped", "imputed"),
    "lump": (False, True),
    "quirk": ("none", "aliased", "empty cell", "separated", "steep", "skewed"),
    # These apply only to the second run, as do "indicators", "repeated" and "sparse".
    "coding": ("treatment", "sum", "baseline", "poly"),
    "labels": ("same", "text", "numbers", "long ids"),
    "units": (False, True),
    "origin": (False, True),
    "order": ("same", "shuffled", "sorted"),
    "source": (
        "arrays",
        "pandas",
        "records",
        "batches",
        "csv",
        "parquet",
        "stata",
        "dask",
        "spark",
    ),
    "source_for": ("both", "fitting", "scoring"),
    "untidy": (False, True),  # fitted from a file with padding and codes, which new rows have too
    "sizes": ("usual", "all shrunk", "some shrunk"),
    "saved": (False, True),
}

Draw = NamedTuple("Draw", [("seed", int), *((name, object) for name in FEATURES)])
PLAIN = Draw(0, *(values[0] for values in FEATURES.values()))
CLUSTERS = ("dask", "spark")

# How often a slow value is drawn, against any other.
_RARITY = {"spark": 0.01, "dask": 0.3, "report": 0.4, "leave one out": 0.05, "compare": 0.4}


def describe(draw):
    """Name a draw by the values that are not the plainest."""
    changed = {name: x for name, x in draw._asdict().items() if x != getattr(PLAIN, name)}
    return ", ".join(f"{name}={value!r}" for name, value in changed.items())


def is_possible(draw):
    """Whether the manual promises an answer to both runs, and the same one."""
    model, verb = draw.model, VERBS[draw.verb]
    spec, response = models.VARIANTS[model], models.response(model)
    resamples = draw.verb in ("bootstrap", "bootstrap statistic")
    absorbs, is_clustered = (
        draw.absorbed != "none",
        draw.errors in ("cluster", "two-way", "jackknife", "survey"),
    )
    is_firth = "firth" in spec.options
    is_remote = draw.source in CLUSTERS
    is_sampled, is_stratified = (
        draw.weights == "sampling_weights",
        draw.errors in ("strata", "survey"),
    )
    has_sampling_weights = is_sampled or (
        draw.weights == "weights" and response in ("two", "three")
    )
    # Leaving one out takes fewer rows, so that the levels of `firm` are short too.
    has_few_rows = draw.verb == "leave one out"
    is_conditional = spec.model == "logit" and (
        draw.absorbed == "short" or (draw.absorbed == "one" and has_few_rows)
    )
    # A `unit` has 12 rows. Gaps or a fold leave under ten, which a binomial fit refuses.
    loses_rows = draw.gaps == "dropped" or draw.verb in ("cross_validate", "compare")
    is_under_ten = has_few_rows or (
        loses_rows and draw.counts == "none" and draw.weights != "trials"
    )
    conflicts = (
        is_conditional
        and (is_clustered or is_stratified or has_sampling_weights),  # they split its levels
        is_conditional and draw.verb in ("means", "observed means", "plot", "plot.diagnostics"),
        response == "two" and not is_conditional and draw.absorbed == "short" and is_under_ten,
        not verb_table.works(model, absorbs, draw.verb.replace("leave one out", "cross_validate")),
        absorbs and (spec.model not in ABSORBING or draw.terms == "no intercept"),
        draw.weights != "none" and not models.takes(model, draw.weights),
        is_sampled and draw.errors not in ("classical", "cluster", "strata", "survey"),
        is_stratified and (draw.weights == "weights" or resamples),
        draw.weights == "trials" and response != "two",
        draw.errors != "classical" and not models.takes(model, "vcov"),
        draw.counts != "none" and not models.takes(model, "counts"),
        draw.offset and not verb_table.works(model, False, "offset"),
        draw.terms in ("slopes", "cells", "nested")
        and not verb_table.works(model, False, "interaction"),
        draw.source == "batches" and draw.verb in ("predict", "augment", "by group"),  # no copies
        draw.source == "stata" and draw.labels == "long ids",  # it has no 64-bit integers
        draw.errors in ("HC3", "jackknife") and not verb_table.works(model, absorbs, draw.errors),
        draw.verb == "profile_intervals" and (draw.errors != "classical" or has_sampling_weights),
        resamples and draw.errors == "two-way",
        draw.untidy and (verb.fits_again or draw.terms == "sparse" or draw.source == "stata"),
        draw.terms == "sparse" and draw.source != "arrays",
        draw.coding == "poly" and (draw.lump or draw.gaps == "imputed"),  # levels with no order
        draw.quirk == "empty cell" and draw.terms not in ("cells", "plain"),
        draw.quirk == "separated" and (response in ("y", "amount") or spec.model in ("lda", "qda")),
        is_firth and (draw.errors != "classical" or has_sampling_weights),
        is_remote and models.holds_rows(model) and draw.source_for != "scoring",
        is_remote and models.holds_rows(model) and verb.fits_again,
        is_remote and verb.is_local,
        # A fold leaves a firm under `LUMP` rows, and `lump` pools terms but not absorbed factors.
        draw.absorbed == "indicators" and draw.lump and verb.fits_again,
        model in models.OWN_TERMS and has_sampling_weights,
        draw.verb in ("select", "best subsets") and has_sampling_weights,
        # Which rows are resampled follows their order and their partitions.
        resamples and (draw.order != "same" or draw.counts == "repeated"),
        resamples and draw.source in (*CLUSTERS, "batches"),
        draw.verb == "leave one out"
        and (is_clustered or draw.lump or not models.leaves_one_out(model)),
    )
    return not any(conflicts)


def _pairs(draw):
    return set(combinations(zip(FEATURES, draw[1:], strict=True), 2))


def _simplest_with(pair):
    """Return a possible draw that has both values, or None if there is none."""
    for model, verb in product(FEATURES["model"], FEATURES["verb"][:2]):
        draw = PLAIN._replace(**{"model": model, "verb": verb} | dict(pair))
        if is_possible(draw):
            return draw
    return None


@cache
def possible_pairs():
    """Map each pair of values that can meet to a draw in which they do."""
    pairs = (
        pair
        for first, second in combinations(FEATURES, 2)
        for pair in product(*([(name, x) for x in FEATURES[name]] for name in (first, second)))
    )
    return {pair: draw for pair in pairs if (draw := _simplest_with(pair))}


def uncovered(draws):
    return set(possible_pairs()).difference(*map(_pairs, draws))


def _choices(draw, name):
    return [each for x in FEATURES[name] if is_possible(each := draw._replace(**{name: x}))]


@cache
def covering():
    """List draws in which every possible pair of values meets, choosing each greedily."""
    rng, left, draws = Random(0), dict(possible_pairs()), []
    # Slow values go first, so that the few draws that need them cover all their pairs.
    for pair in sorted(left, key=lambda pair: min(_RARITY.get(x, 1) for _, x in pair)):
        if pair not in left:
            continue
        draw, free = left[pair], [name for name in FEATURES if name not in dict(pair)]
        for name in rng.sample(free, len(free)):
            draw = max(
                _choices(draw, name),
                key=lambda each, name=name: (
                    sum(pair in left for pair in _pairs_of(each, name)),
                    rng.random() * _RARITY.get(getattr(each, name), 1),
                ),
            )
        draws.append(draw._replace(seed=len(draws)))
        for met in _pairs(draw):
            left.pop(met, None)
    return draws


def _pairs_of(draw, name):
    values, place = list(zip(FEATURES, draw[1:], strict=True)), list(FEATURES).index(name)
    yield from ((other, values[place]) for other in values[:place])
    yield from ((values[place], other) for other in values[place + 1 :])


def at_random(seed):
    """Draw each feature in turn, from the values that suit those before it."""
    rng, draw = Random(seed), PLAIN._replace(seed=seed)
    for name in FEATURES:
        choices = _choices(draw, name)
        values = [getattr(each, name) for each in choices]
        # The plainest value of an option is the likeliest, so that few studies have every option.
        favoured = None if name in ("model", "verb") else getattr(PLAIN, name)
        (draw,) = rng.choices(choices, [_RARITY.get(x, 1) + (x == favoured) for x in values])
    return draw
