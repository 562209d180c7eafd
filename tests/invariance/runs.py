"""Run a draw's study twice, plainly and with its changes, and compare the answers."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from invariance import models, routes, sizes, tables
from invariance.draws import CLUSTERS, PLAIN, TERMS, Draw
from invariance.verbs import VERBS

import betahat as bh

_ERRORS = {
    "classical": {},
    "HC1": {"vcov": "HC1"},
    "HC3": {"vcov": "HC3"},
    "cluster": {"cluster": "team"},
    "two-way": {"cluster": ["team", "region"]},
    "jackknife": {"cluster": "team", "vcov": "HC3"},
    "strata": {"strata": "region"},
    "survey": {"strata": "period", "cluster": "team"},
}
_ABSORBED = {
    "none": "",
    "one": " | firm",
    "two": " | firm + period",
    "short": " | unit",
    "indicators": " | firm + period",
}
_CHANGES = ("coding", "labels", "units", "origin", "order", "source", "untidy", "sizes", "saved")
# These put the levels in another order, but leave the positive class last.
_LABELS = {
    "text": {
        "g": {"a": "Žilina", "b": "b: [2]", "c": "10 + a", "p": "A", "q": "z z", "r": "é"},
        "h": {"u": "up", "v": "Down"},
        "two": {"no": "absent", "yes": "présent"},
        "three": {"high": "z high", "low": "m low", "mid": "a mid"},
    },
    "numbers": {
        "g": {"a": 30, "b": 2, "c": 100, "p": -1, "q": 7, "r": 500},
        "h": {"u": 1, "v": 0},
        "two": {"no": 0, "yes": 1},
    },
}
# The terms whose columns span the same space when x is moved, and whose columns themselves do.
_SAME_SPAN = ("slopes", "nested", "square")


@dataclass(frozen=True)
class Run:
    """One of a draw's two runs: what a verb needs to ask its question, and to read the answer."""

    draw: Draw
    is_second: bool
    folder: Path
    spark: object  # gives a session

    @cached_property
    def changes(self):
        """The draw; for the first run, with nothing changed."""
        unchanged = {name: getattr(PLAIN, name) for name in _CHANGES}
        return self.draw if self.is_second else self.draw._replace(**unchanged)

    def label(self, column, value):
        """Return what this run calls a level or class."""
        return _LABELS.get(self.changes.labels, {}).get(column, {}).get(value, value)

    def unit(self, column):
        """Return how many of this run's units make one of the first run's."""
        powers = np.random.default_rng(self.draw.seed).integers(-7, 8, 2)
        return 3 * 10.0 ** powers[int(column == "z")] if self.changes.units else 1.0

    def _origin(self, column):
        draw = self.draw
        changes_model = draw.terms in _SAME_SPAN and (
            models.sees_columns(draw.model) or draw.terms == "square"
        )
        is_fixed = column in ("x", "twice") and (changes_model or draw.quirk == "aliased")
        # A penalty on every level leaves nothing free to take up the move.
        has_constant = draw.terms != "no intercept" or not models.is_penalized(draw.model)
        return 2e5 if self.changes.origin and has_constant and not is_fixed else 0.0

    @cached_property
    def response(self):
        return "successes" if self.draw.weights == "trials" else models.response(self.draw.model)

    @cached_property
    def formula(self):
        draw, changes = self.draw, self.changes
        factors = {}
        for name, other in {"g": "b", "h": "v", "site": "s03"}.items():
            is_number = changes.labels == "numbers" and name != "site"
            factors[name] = {
                "treatment": f"C({name})" if is_number else name,
                "sum": f"C({name}, sum)",
                "poly": f"C({name}, poly)",
                "baseline": f"C({name}, ref={self.label(name, other)!r})",
            }[changes.coding]
        terms = TERMS[draw.terms].format(**factors)
        terms += " + twice" * (draw.quirk == "aliased") + " + offset(exposure)" * draw.offset
        terms += f" + {factors['g']} * shop" * tables.has_wide_cells(draw)
        terms += models.OWN_TERMS.get(draw.model, "")
        absorbed = _ABSORBED[draw.absorbed]
        if self.is_second and draw.absorbed == "indicators":
            absorbed = " + C(firm) + C(period)"
        return f"{self.response} ~ {terms}{absorbed}{models.FIRST_STAGES.get(draw.model, '')}"

    @cached_property
    def spec(self):
        draw = self.draw
        spec, options = models.VARIANTS[draw.model], dict(_ERRORS[draw.errors])
        if draw.weights != "none":
            options[draw.weights] = "trials" if draw.weights == "trials" else "w"
        if draw.counts != "none" and not self._repeats:
            options["counts"] = "k"
        if draw.gaps == "imputed":
            options["impute"] = True
        if draw.lump:
            options["lump"] = tables.LUMP
        if models.takes(draw.model, "order"):
            options["order"] = [self.label("three", name) for name in ("low", "mid", "high")]
        # Shuffled folds follow the order of the rows.
        k = spec.options.get("k", 5)
        is_fixed = np.isscalar(spec.options.get("penalty"))
        is_fixed |= models.holds_rows(draw.model) and isinstance(k, int)
        if models.takes(draw.model, "folds") and not is_fixed:
            options["folds"] = "fold"
        return bh.spec(spec, **options)

    @cached_property
    def fit(self):
        fit = bh.fit(self.formula, self._serve(self._tables[0], "fitting"), self.spec)
        if self.changes.saved:
            bh.save(fit, self.folder / "model.json")
            return bh.load(self.folder / "model.json")
        return fit

    @cached_property
    def rows(self):
        """The training rows, as a verb is given them."""
        return self._serve(self._tables[0], "scoring")

    @cached_property
    def new(self):
        """Other rows, in the same order in both runs."""
        return self._serve(self._tables[1], "scoring", "new")

    @property
    def is_remote(self):
        return self.changes.source in CLUSTERS and self.draw.source_for != "fitting"

    @property
    def _repeats(self):
        return self.is_second and self.draw.counts == "repeated"

    @cached_property
    def _tables(self):
        rows, new = map(self._recoded, tables.table(self.draw))
        if self._repeats:
            rows = rows[np.repeat(np.arange(len(rows)), rows["k"])]
        if self.changes.order == "shuffled":
            rows = rows.sample(fraction=1, shuffle=True, seed=self.draw.seed)
        elif self.changes.order == "sorted":
            rows = rows.sort(self.response, "g", descending=True)
        return rows, new

    def _recoded(self, rows):
        moved = (
            (pl.col(name) + self._origin(name)) * self.unit(name)
            for name in ("x", "z", "twice", "m3", "t")
        )
        renamed = (
            pl.col(name).replace_strict(labels)
            for name, labels in _LABELS.get(self.changes.labels, {}).items()
        )
        rows = rows.with_columns(*moved, *renamed)
        if self.draw.weights == "sampling_weights":  # whose units mean nothing
            rows = rows.with_columns(pl.col("w") * self.unit("w"))
        groups = pl.col("firm", "period", "unit", "team", "region")
        if self.changes.labels == "numbers":
            rows = rows.with_columns(groups.str.slice(1).cast(pl.Int32) * -7 + 1000)
        elif self.changes.labels == "long ids":  # which float64 cannot tell apart
            rows = rows.with_columns(groups.str.slice(1).cast(pl.Int64) + 2**60)
        return rows

    def _serve(self, rows, purpose, name=""):
        if self.changes.untidy:
            rows = tables.untidy(rows)
            if purpose == "fitting":
                rows.write_csv(path := self.folder / "untidy.csv")
                return bh.source(path, missing=[tables.MISSING_CODE])
        is_chosen = self.is_second and self.draw.source_for in ("both", purpose)
        if self.draw.terms == "sparse" or (is_chosen and self.draw.source == "arrays"):
            return routes.as_arrays(rows, is_sparse=is_chosen and self.draw.terms == "sparse")
        if not is_chosen:
            return rows
        return routes.served(rows, self.draw.source, self.folder / (name or purpose), self.spark)

    def answer(self):
        """Return the verb's figures, or its refusal."""
        refits = self.is_second and VERBS[self.draw.verb].without_shortcuts
        with (
            warnings.catch_warnings(),
            sizes.shrunk(self.changes.sizes, self.draw.seed),
            routes.without_shortcuts() if refits else nullcontext(),
        ):
            warnings.simplefilter("ignore", bh.BetahatWarning)
            warnings.simplefilter("error", RuntimeWarning)
            try:
                return list(VERBS[self.draw.verb].ask(self))
            except bh.BetahatError as refusal:
                return refusal


def _is_corrected_alike(draw):
    # A two-way covariance is repaired if any direction needs it, and indicators add directions.
    if draw.errors == "two-way":
        return False
    if draw.errors == "strata" or (draw.weights, draw.errors) == ("sampling_weights", "classical"):
        return True
    if draw.errors == "survey" or draw.weights == "sampling_weights":
        return False  # clusters are charged for indicators, but not for absorbed effects
    if draw.errors == "cluster":  # R's default is HC1 for least squares alone
        return draw.model in ("ols", *models.FIRST_STAGES)
    return draw.errors in ("HC1", "jackknife") or draw.model in ("ols", "glm", *models.FIRST_STAGES)


def altered(draw):
    """Name what a draw's changes do alter, so that figures which depend on it are passed over."""
    aspects = {
        "contrasts": draw.coding in ("sum", "poly"),
        "baseline": draw.coding == "baseline" or draw.labels in _LABELS,
        "labels": draw.labels != "same",
        "units": draw.units,
        "origin": draw.origin,
        "absorption": draw.absorbed == "indicators",
        # Absorbed fits take fixest's small-sample corrections, and only some of those are R's.
        "correction": draw.absorbed == "indicators" and not _is_corrected_alike(draw),
        "copies": draw.counts == "repeated",
        "order": draw.order != "same",
        "place": draw.source in CLUSTERS and draw.source_for != "fitting",
    }
    return {name for name, is_altered in aspects.items() if is_altered}


def compare(draw, folder, spark=None):
    """Assert that both runs give one answer. Return the refusal, if that is their answer."""
    first, second = (Run(draw, each, folder, spark).answer() for each in (False, True))
    refusals = [each for each in (first, second) if isinstance(each, Exception)]
    if refusals:
        which = "first" if refusals[0] is first else "second"
        assert len(refusals) == 2, f"Only the {which} run is refused: {refusals[0]}"
        return first
    expected, found = (
        {each.name: each for each in figures if not altered(draw).intersection(each.depends)}
        for figures in (first, second)
    )
    assert expected, "Nothing is compared."
    assert expected.keys() == found.keys(), f"Only one run has {expected.keys() ^ found.keys()}."
    for name, figure in expected.items():
        _assert_same(name, figure.values, found[name].values, max(1e-6, figure.tolerance))
    return None


def _assert_same(name, expected, found, tolerance):
    expected, found = np.asarray(expected), np.asarray(found)
    assert expected.shape == found.shape, f"{name}: {expected} became {found}"
    if expected.dtype.kind in "US":
        assert (expected == found).all(), f"{name}: {expected} became {found}"
        return
    expected, found = expected.astype(float), found.astype(float)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    is_same = np.isclose(found, expected, rtol=0, atol=tolerance * size, equal_nan=True)
    assert is_same.all(), f"{name}: {expected[~is_same][:4]} became {found[~is_same][:4]}"


def require_one_answer(draw, folder, spark=None):
    """Assert as `compare` does. Only awkward data excuses a refusal, which compares nothing."""
    refusal = compare(draw, folder, spark)
    assert refusal is None or draw.quirk != "none", refusal
