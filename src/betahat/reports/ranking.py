"""Which of several models predicts best, by how much, and whether chance could explain it."""

import numpy as np

from betahat import plot
from betahat.assess.cross_validation.compare import BASELINE, Comparison
from betahat.base.display import Grid, number
from betahat.base.errors import counted
from betahat.metrics.catalog import METRICS
from betahat.plot.performance import rows_name
from betahat.reports.page import Section
from betahat.reports.pictures import Gallery
from betahat.reports.units import amount
from betahat.reports.verdicts import Threshold, definitions, out_of_fold_rows, verdict

_PAIRED = (
    "the gap, give or take two standard errors of the two models' differences on the same folds. "
    "Chance could explain a gap whose interval includes 0."
)


def ranking(compared: Comparison, threshold: Threshold | None) -> Section:
    """Say whether any model beats guessing, which did best, and by how much."""
    shown, rows = compared.summary(), rows_name(compared)
    best, gallery = compared.results[compared.best], Gallery(rows)
    caveat = "The best of several looks a little better here than it will on new rows."
    if best.confusion and len(best.repeat_results) > 1:
        caveat += " Curves and counts are from the first repeat."
    gallery.add(plot.comparison, compared, lines=len(compared.results) + len(compared.failures) + 3)
    if best.roc:
        gallery.add(plot.roc, compared)
        gallery.add(plot.precision_recall, compared)
    elif best.confusion:
        gallery.add(plot.confusion, compared)
    models = {
        "Name": list(compared.results),
        "Model": [repr(each.spec) for each in compared.results.values()],
        "Formula": [each.formula for each in compared.results.values()],
    }
    measures = [name for name in best.metrics if name != "mse" or name == compared.by]
    return Section(
        "Which model predicts best",
        rows,
        paragraphs=[
            f"{_against_guessing(compared)} {_against_the_next(compared)}".strip(),
            *verdict(best, threshold, compared.best),
            f"{out_of_fold_rows(best)} {caveat}",
        ],
        facts=shown.facts,
        grids=[_measures(compared, measures), _gaps(compared), Grid(models, "What was fitted")],
        definitions=[
            ("Baseline", "guessing, which ignores the predictors."),
            *definitions(measures),
            ("Paired interval", _PAIRED),
        ],
        pictures=gallery.pictures,
        notes=[*shown.notes, *gallery.refusals],
    )


def _gap(compared: Comparison, name: str) -> tuple[float, float, float]:
    """Return how far a model is behind the best, and the ends of the paired interval."""
    gap, error = compared.differences[name]
    gap *= -1 if METRICS[compared.by].higher_is_better else 1
    return gap, gap - 2 * error, gap + 2 * error


def _against_guessing(compared: Comparison) -> str:
    best, title = compared.best, METRICS[compared.by].short_title
    own = number(compared.results[best].metrics[compared.by], 4)
    among = f"Of {counted(len(compared.results.keys() - {BASELINE}), 'model')}"
    if compared.passed_over:
        among += f", and leaving aside the separated {', '.join(compared.passed_over)}"
    if BASELINE not in compared.results:
        return f"{among}, {best} did best ({title} {own})."
    guessing = number(compared.results[BASELINE].metrics[compared.by], 4)
    scores = f"{title} {own}, against {guessing} for guessing without the predictors"
    gap, low, _ = _gap(compared, BASELINE)
    if not gap > 0:
        return f"No model beats guessing. {among}, {best} came closest ({scores})."
    if low <= 0:
        return (
            f"No model beats guessing by more than chance could explain. {among}, {best} scored "
            f"best ({scores})."
        )
    return f"{among}, {best} did best ({scores}). {_lead(compared, BASELINE, 'guessing')}"


def _against_the_next(compared: Comparison) -> str:
    others = (BASELINE, compared.best, *compared.passed_over)
    rivals = [name for name in compared.results if name not in others]
    if not rivals:
        return ""
    words = _lead(compared, rivals[0], f"the next model, {rivals[0]},")
    if close := [name for name in rivals[1:] if name in compared.within_2_se]:
        words += f" Chance could explain its lead over {', '.join(close)}."
    return words


def _lead(compared: Comparison, name: str, called: str) -> str:
    gap, low, high = _gap(compared, name)
    if gap == 0:
        return f"It ties with {called.removesuffix(',')}."
    words = f"It leads {called} by {amount(gap)}"
    if np.isfinite(gap) and not METRICS[compared.by].higher_is_better:
        words += f", or {number(100 * gap / compared.results[name].metrics[compared.by], 2)}%"
    if not np.isfinite(low):
        return f"{words}; whether chance could explain that cannot be told from this measure."
    chance = "more than chance could explain" if low > 0 else "which chance could explain"
    return f"{words}, {chance} (paired interval {amount(low)} to {amount(high)})."


def _measures(compared: Comparison, names: list[str]) -> Grid:
    results, titles = compared.results, {name: METRICS[name].short_title for name in names}
    if "error_rate" in titles:
        titles["error_rate"] += ", likeliest class"
    columns = {
        titles[name]: [each.metrics.get(name) for each in results.values()]
        for name in sorted(names, key=lambda name: name != compared.by)
    }
    return Grid({"Model": list(results), **columns}, f"Ranked by {titles[compared.by]}")


def _gaps(compared: Comparison) -> Grid:
    names = [name for name in compared.results if name != compared.best]
    gaps, lows, highs = np.reshape([_gap(compared, name) for name in names], (-1, 3)).T
    chance = np.where(np.isnan(lows), "unknown", np.where(lows * highs <= 0, "yes", "no"))
    columns = {
        "Model": names,
        "Gap": gaps,
        "Paired interval from": lows,
        "to": highs,
        "Could be chance": chance.tolist(),
    }
    return Grid(columns, f"How far each is behind {compared.best}")
