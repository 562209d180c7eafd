"""What a reader must know to read the coefficients and the dispersion."""

import numpy as np

from betahat.base.display import number
from betahat.families.links import IDENTITY, LOG
from betahat.models.penalized.records import has_penalty
from betahat.plot.outcomes import has_cutpoints
from betahat.results.linear_model import LinearModel

_ASSOCIATION = (
    "Each statement compares rows that are alike in the model's other terms. It describes an "
    "association, and does not show that changing one thing would change the other."
)
_INSTRUMENTED = (
    "An endogenous term's estimate rests on only the part of it that the instruments move. It is "
    "the effect of changing that term if they bear on the response in no other way, which the "
    "data cannot show. The other terms are controls, whose estimates need not be effects."
)
# By the name of exp(coefficient): what it multiplies, and what a reader must know of that.
RATIOS = {
    "odds ratio": (
        "odds of",
        "Odds are the chance of an outcome divided by the chance of the alternative. Twice the "
        "odds is nearly twice the chance only when the outcome is rare.",
    ),
    "risk ratio": (
        "risk of",
        "The risk of an outcome is its probability, so each risk ratio multiplies that directly.",
    ),
    "rate ratio": (
        "rate of",
        "A rate is the mean count for a given exposure, so each rate ratio multiplies that mean.",
    ),
    "hazard ratio": (
        "hazard of",
        "The hazard here is −log(1 − probability): the rate of events, if the outcome is that at "
        "least one occurs. A hazard ratio is near the ratio of probabilities only when they are "
        "small.",
    ),
}


def has_own_effects(model: LinearModel) -> bool:
    """Whether a coefficient means anything alone. With an equation for every class, none does."""
    return not model.equation_labels or model.equation_labels != model.mean_labels


def explanations(model: LinearModel, has_rows: bool) -> list[str]:
    """Say how to read the sentences of `meanings`."""
    if not has_own_effects(model):
        return [
            "Each class has its own coefficients, and only the difference between two classes' is "
            "a log odds ratio. Read the effects from the curves."
        ]
    words = [_INSTRUMENTED if model.design.instruments else _ASSOCIATION]
    if shared := [*(["offset"] if model.design.offsets else []), *model.design.strict_keys]:
        words[0] += f" The rows compared also have the same {' and '.join(shared)}."
    if any(variable.levels is None for variable in model.design.variables):
        size = "one standard deviation" if has_rows else "three tenths of its range"
        words.append(
            f"So that sizes can be compared, each number is moved by about {size}. The predictors "
            "that move the predictions most come first."
        )
    if model.ratio in RATIOS:
        words.append(RATIOS[model.ratio][1])
    elif model.ratio is None and model.link is not IDENTITY:
        words.append(
            f"Under the {model.link.name} link a coefficient gives a direction, but no ratio and "
            "no fixed difference in the outcome. Read sizes from the curves or the average changes."
        )
    if has_penalty(model) and not model.penalty:
        words.append("A penalty of 0 shrinks nothing. These estimates have no intervals.")
    elif not model.has("wald"):
        words.append(
            "The penalty shrinks these estimates towards zero so that the model predicts better. "
            "They have no intervals, and tend to understate. Predictors that it set to zero are "
            "not listed, and may still be related to the response."
        )
    # Random intercepts multiply every mean alike under a log link, so its ratios hold on average.
    has_slopes = any(term.slopes for term in model.design.random)
    if model.has("random") and model.link is not IDENTITY and (has_slopes or model.link is not LOG):
        words.append(
            "Each statement is for rows with the same random effects. The effect on the average "
            "over all groups is not the same: an odds ratio, for one, is usually nearer 1."
        )
    if has_cutpoints(model):
        words.append(
            "The model takes each slope to be the same wherever the classes are split into lower "
            "and higher. The cutpoints only place those splits, and are not effects."
        )
    return words


def dispersion_in_words(model: LinearModel) -> list[str]:
    """Say what any θ or dispersion tells of the spread about the fitted means."""
    found = model.statistics()
    if np.isfinite(theta := found.get("theta", np.nan)):
        return [
            f"A count with mean m has variance m + m²/θ, and θ is estimated as {number(theta, 3)}. "
            "The smaller θ is, the more the counts vary beyond Poisson's variance of m."
        ]
    if np.isfinite(found.get("dispersion", np.nan)):
        has_precisions = model.design.roles.weights and not model.design.roles.sampled
        weighted = "At a weight of 1, the" if has_precisions else "The"
        return [
            f"{weighted} variance about a fitted mean is estimated as {number(model.dispersion, 3)}"
            f" (the dispersion){_variance_function(model)}."
        ]
    return []


def _variance_function(model: LinearModel) -> str:
    """Say what the dispersion multiplies, where that is a power of the mean."""
    means = np.array([0.125, 0.25, 0.5])
    powers = np.log(model.family.variance(means)) / np.log(means)
    if not np.allclose(powers, power := powers[0]):
        return f" times the {model.family.title.lower().removeprefix('quasi-')} variance"
    plain = {0.0: "", 1.0: " times the mean", 2.0: " times the square of the mean"}
    return plain.get(round(power, 9), f" times the mean to the power {power:g}")
