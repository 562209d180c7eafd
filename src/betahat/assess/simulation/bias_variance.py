"""Split a regression model's test error into squared bias, variance and noise, by simulation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat import engine
from betahat.assess.candidates import Candidate, with_setting
from betahat.base import limits
from betahat.base.arrays import Floats, as_python
from betahat.base.display import Displayed, Grid, Summary, frame
from betahat.base.errors import (
    BetahatError,
    DataError,
    FormulaError,
    collecting_warnings,
    counted,
    quoted,
    require_count,
    warn,
)
from betahat.base.keywords import as_list, checks_keywords
from betahat.base.progress import track
from betahat.design.learn.opening import completeness_of
from betahat.design.missing.complete_cases import Completeness
from betahat.design.plan import columns_read, expand
from betahat.formula import Name, parse
from betahat.models import specs
from betahat.models.rivals import plain_model
from betahat.resampling.seeds import Rng, seed_of
from betahat.results.fit import Fit
from betahat.sources import as_source, with_columns

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class BiasVariance(Displayed):
    """Each model's expected squared error, in its three parts; see `bias_variance`."""

    models: tuple[str, ...]
    parameter: str | None  # the setting that varies, if one was named
    values: tuple[Any, ...]  # its value in each model
    bias_squared: Floats
    variance: Floats
    noise: float  # as a variance
    test_error: Floats  # measured on fresh responses
    std_error: Floats  # the Monte Carlo error of `test_error`
    replicates: int
    notes: tuple[str, ...]

    @property
    def expected_error(self) -> Floats:
        """The sum of squared bias, variance and noise."""
        return self.bias_squared + self.variance + self.noise

    @property
    def best(self) -> str:
        """The model with the least expected error."""
        return self.models[int(self.expected_error.argmin())]

    def tidy(self) -> "pl.DataFrame":
        """Return a row for each model, with the three parts, their sum and the measured error."""
        return frame(self._columns())

    def summary(self) -> Summary:
        facts = [("Training sets", f"{self.replicates:,}"), ("Least error", self.best)]
        return Summary("Bias and variance", facts, [Grid(self._columns())], notes=self.notes)

    def _columns(self) -> dict[str, Any]:
        return {
            "model": list(self.models),
            **({self.parameter: list(self.values)} if self.parameter else {}),
            "bias_squared": self.bias_squared,
            "variance": self.variance,
            "noise": [self.noise] * len(self.models),
            "expected_error": self.expected_error,
            "test_error": self.test_error,
            "std_error": self.std_error,
        }


@checks_keywords
def bias_variance(
    formula: str | Sequence[str],
    data: object,
    model: str | specs.Spec | Sequence[str | specs.Spec] = "ols",
    *,
    truth: Fit | Callable[["pl.DataFrame"], object],
    noise: float | None = None,
    test: object = None,
    replicates: int = 200,
    rng: Rng = 0,
    **over: Any,
) -> BiasVariance:
    """Measure squared bias and variance by refitting on responses simulated from a known truth.

    Parameters
    ----------
    formula : str or list of str
        The response is a plain name; its values are simulated.
    data : frame, dict, path or function
        The training predictors, held in memory and fixed. A function of a NumPy Generator draws
        new ones for each training set.
    model : str, Spec or a list of them
        Each is tried with each formula.
    truth : function or Fit
        The true mean: a function of a Polars frame of the predictors, or a reference fit.
    noise : float
        The standard deviation of the Gaussian noise; by default, the reference fit's `sigma`,
        over the root of each row's weight if it has weights.
    test : frame, dict or path, optional
        Where the error is averaged. By default `data`, or one more draw of it.
    replicates : int
        The number of training sets, which all models share.
    rng : int or numpy.random.Generator
    **over
        One setting with a list of values: an option of the model, as in ``k=[1, 5, 25]``, or a
        name that the formula has in braces, as in ``"y ~ poly(x, {degree})"``.

    Returns
    -------
    BiasVariance

    Examples
    --------
    >>> import betahat as bh
    >>> x = {"x": [i / 10 for i in range(40)]}
    >>> bh.bias_variance("y ~ poly(x, {degree})", x, truth=lambda rows: rows["x"] ** 2, noise=1,
    ...                  degree=[1, 2, 6], replicates=50).best
    'y ~ poly(x, 2)'
    """
    require_count("replicates", replicates, 2, limits.REPLICATES)
    parameter, values, candidates = _candidates(formula, model, over)
    names = _names(candidates)
    response, sigma = _response(candidates), _noise(truth, noise)
    generator = np.random.default_rng(seed_of(rng))
    reference = truth._model.design if isinstance(truth, Fit) else None
    has_precisions = reference and noise is None and not reference.roles.sampled
    weights = reference.roles.weights if reference and has_precisions else None

    def points(source: object) -> tuple["pl.DataFrame", Floats, Floats]:
        given = source(generator) if callable(source) else source
        rows, signal = _with_truth(given, truth, candidates, response)
        return rows, signal, sigma / np.sqrt(_precisions(rows, weights))

    fixed = None if callable(data) else points(data)
    test_rows, target, test_sigmas = points(test) if test is not None else fixed or points(data)
    means = np.zeros((len(candidates), len(target)))
    squares, errors = np.zeros(len(candidates)), []
    with collecting_warnings() as alerts, engine.single_threaded_blas():
        for done in track(range(replicates), replicates, "Simulating"):
            rows, signal, sigmas = fixed or points(data)
            rows = rows.with_columns(frame({response: generator.normal(signal, sigmas)}))
            predicted = np.array(
                [_predict(*each, rows, test_rows) for each in zip(names, candidates, strict=True)]
            )
            errors.append(((predicted - generator.normal(target, test_sigmas)) ** 2).mean(axis=1))
            # Welford's update, which is accurate even for a small variance beside a large bias.
            deviations = predicted - means
            means += deviations / (done + 1)
            squares += (deviations * (predicted - means)).mean(axis=1)

    variance = squares / (replicates - 1)
    # The mean of finitely many fits has variance of its own, which must not count as bias.
    bias_squared = np.maximum(((means - target) ** 2).mean(axis=1) - variance / replicates, 0.0)
    notes = []
    if alerts:
        notes.append(f"The fits gave {counted(len(alerts), 'warning')}, first: {alerts[0]}")
    warn(*notes)
    if reference and (own := reference.response.expr.text) != response:
        notes.append(f"{response} is simulated as the reference fit's {own}, and in its units.")
    return BiasVariance(
        models=names,
        parameter=parameter,
        values=values,
        bias_squared=bias_squared,
        variance=variance,
        noise=float(np.mean(test_sigmas**2)),
        test_error=np.mean(errors, axis=0),
        std_error=np.std(errors, axis=0, ddof=1) / np.sqrt(replicates),
        replicates=replicates,
        notes=tuple(notes),
    )


def _candidates(
    formula: Any, model: Any, over: Mapping[str, Any]
) -> tuple[str | None, tuple[Any, ...], list[Candidate]]:
    """Cross the formulas, the models and the values of the setting that varies."""
    if len(over) > 1:
        raise BetahatError("Vary one setting at a time, and fix others with bh.spec(model, ...).")
    formulas, models = _one_or_more(formula, "formula"), _one_or_more(model, "model")
    parameter = next(iter(over), None)
    values = _one_or_more(over[parameter], parameter) if parameter else [None]
    found = []
    for text, own, value in product(formulas, models, values):
        text, options = with_setting(text, parameter, value) if parameter else (text, {})
        spec = specs.spec(plain_model(0) if own == "auto" else own, **options)
        if spec.model == "auto" or specs.response_of(spec) != "numbers":
            raise BetahatError(
                f"Bias and variance split a squared error, so {spec.model} does not apply. Use "
                "ols, robust or knn_regression; to judge classifiers, see simulate."
            )
        found.append(Candidate(text, spec))
    return parameter, tuple(values * len(formulas) * len(models) if parameter else ()), found


def _one_or_more(given: Any, option: str) -> list[Any]:
    if isinstance(given, Mapping) or hasattr(given, "get_params"):  # one value, though iterable
        return [given]
    if not (values := as_list(given, option, limits.CANDIDATES)):
        raise BetahatError(f"{option} is empty. Give at least one.")
    return list(map(as_python, values))


def _names(candidates: Sequence[Candidate]) -> tuple[str, ...]:
    """Name each candidate by whichever of its formula and its model varies."""
    if len({repr(each.spec) for each in candidates}) == 1:
        return tuple(each.formula for each in candidates)
    one_formula = len({each.formula for each in candidates}) == 1
    return tuple(repr(spec) if one_formula else f"{spec}: {text}" for text, spec in candidates)


def _response(candidates: Sequence[Candidate]) -> str:
    response, *others = {parse(candidate.formula).response for candidate in candidates}
    if others or not isinstance(response, Name):
        raise FormulaError(
            "The response is simulated on the scale of `truth`, so give it one plain name in "
            "every formula, such as y."
        )
    return response.name


def _noise(truth: object, noise: object) -> float:
    if truth._model.has("classes") if isinstance(truth, Fit) else not callable(truth):
        raise BetahatError("truth must be a function of the rows, or a fitted regression model.")
    noise = getattr(truth, "sigma", None) if noise is None else noise
    if not isinstance(noise, Real) or not 0 <= float(noise) < 1e140:
        raise BetahatError(f"Give noise as the errors' standard deviation, not {quoted(noise)}.")
    return float(noise)


def _with_truth(
    data: object, truth: Any, candidates: Sequence[Candidate], response: str
) -> tuple["pl.DataFrame", Floats]:
    """Load the rows that the truth and every model can use, and the true mean of each."""
    rows = with_columns(as_source(data), {})
    if not rows.height:
        raise DataError("The data has no rows. Give the predictors to simulate responses for.")
    given = truth.predict(rows) if isinstance(truth, Fit) else truth(rows)
    try:
        signal = np.broadcast_to(np.asarray(given, np.float64), rows.height)
    except (TypeError, ValueError):
        raise DataError(f"truth must give a number for each of the {rows.height:,} rows.") from None
    rows = rows.with_columns(frame({response: signal}))
    source, names = as_source(rows), set()
    for candidate in candidates:
        parsed, roles = parse(candidate.formula), candidate.spec.roles
        terms, _ = expand(parsed, source, list(roles.named().values()))
        names.update(columns_read(parsed, terms, roles))
    with source.open(sorted(names)) as table:
        rules = (completeness_of([parse(c.formula)], table, c.spec.roles) for c in candidates)
        usable = reduce(Completeness.also, rules).usable
        complete = np.concatenate(list(engine.in_order(table, usable)))
    if not complete.any() or np.isinf(signal).any():
        raise DataError("truth is infinite, or missing wherever the predictors are not. Check it.")
    if not complete.all():
        warn(f"Dropped {counted(int((~complete).sum()), 'row')} with missing values.")
    return rows.filter(complete), signal[complete]


def _precisions(rows: "pl.DataFrame", weights: str | None) -> Floats:
    """Return the reference fit's weight for each row, or one for all."""
    if weights is None:
        return np.ones(1)
    if weights in rows.columns and rows[weights].dtype.is_numeric():
        values = rows[weights].to_numpy().astype(np.float64)
        if (values > 0).all():
            return values
    raise DataError(
        f"The reference fit's noise depends on its weights, so every row needs a positive "
        f"{weights!r}. Supply them, or give one noise= for all rows."
    )


def _predict(
    name: str, candidate: Candidate, rows: "pl.DataFrame", test_rows: "pl.DataFrame"
) -> Floats:
    predictions = specs.fit(candidate.formula, rows, candidate.spec).predict(test_rows)
    if np.isnan(predictions).any():
        raise DataError(
            f"The training rows do not determine {name} at every test point. Use more "
            "rows or fewer terms."
        )
    return predictions
