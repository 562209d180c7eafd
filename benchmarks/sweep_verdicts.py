"""Compare one fit with R's answer, and name the reason for any difference."""

import re
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import mean_tweedie_deviance

import betahat as bh
from benchmarks.sweep_tasks import Task, is_number

TOLERANCE = 1e-5
# R's searches over variances and penalties settle fewer digits.
TOLERANCES = {"mixed": 1e-3, "gam": 1e-3}
CRITERION_TOLERANCE = 1e-4  # in twice the log-likelihood
VARIANCE_POWERS = {
    "gaussian": 0,
    "poisson": 1,
    "quasipoisson": 1,
    "gamma": 2,
    "inverse_gaussian": 3,
}
# Where R returns a fit that means nothing, betahat refuses; see docs/coming-from.md.
REFUSALS = {
    "absorb the instrument": "refused: the effects absorb an instrument",
    "has only 1 class": "refused: one class is left",
    "so there is only 1 class": "refused: one class is left",
    "values are all distinct": "refused: `.` takes in an ID column",
    "constant within each class": "refused: a mix of columns is constant within classes",
    "looks like a measurement": "refused: a measurement as classes",
    "training rows. Lower k": "refused: fewer rows than k",
    "put the rows in the same groups": "refused: two random terms have the same groups",
    "has a level for every row": "refused: a level for every row",
    "no level has a slope of its own": "refused: a random slope is constant within levels",
}

Figures = dict[str, np.ndarray]


def objective(task: Task, fit: Any, theirs: Figures) -> float:
    """Work out from the fit's predictions what is minimised: a deviance, plus any penalty."""
    rows = task.frame.dropna()
    response, family = rows.iloc[:, 0].to_numpy(), task.options.get("family", "gaussian")
    # Rows that absorbed effects leave out have no prediction, and would be fitted exactly.
    if task.has_classes:
        observed = response[:, None] == np.array(fit.classes, object)
        chances = fit.predict_proba(rows, unseen="missing")
        loss = -2 * np.nansum(np.log(chances[observed]))
        if "conditional" in theirs:  # divide by the chance of each level's total
            for own in rows.groupby(rows.columns[-1], observed=True).indices.values():
                if len(own := own[~np.isnan(chances[own, 1])]):
                    loss += 2 * np.log(reduce(np.convolve, chances[own])[observed[own, 1].sum()])
    else:
        mean = fit.predict(rows, unseen="missing")
        response, mean = response[~np.isnan(mean)], mean[~np.isnan(mean)]
        if family != "gaussian":
            mean = np.clip(mean, 1e-300, 1e100)
        if family != "negative_binomial":
            power = task.options.get("power", VARIANCE_POWERS.get(family))
            loss = len(mean) * mean_tweedie_deviance(response, mean, power=power)
        elif np.isinf(theta := fit.glance()["theta"][0]):
            loss = -2 * stats.poisson.logpmf(response, mean).sum()
        else:
            loss = -2 * stats.nbinom.logpmf(response, theta, theta / (theta + mean)).sum()
    if "penalty" in theirs:
        mix, spread = task.options["mix"], theirs["spread"]
        sizes = np.abs(
            fit.tidy()["estimate"].to_numpy().reshape(-1, 1 + len(spread))[:, 1:] * spread
        )
        charge = (mix * sizes + (1 - mix) * sizes**2 / 2 / theirs["unit"]).sum()
        loss += 2 * len(rows) * theirs["penalty"][0] * charge
    return float(loss)


def largest_gap(ours: np.ndarray, theirs: np.ndarray, scale: Any) -> float:
    """Return the largest scaled difference, which is NaN if only one of a pair is missing."""
    if ours.shape != theirs.shape:
        return np.nan
    both_missing = np.isnan(ours) & np.isnan(theirs)
    return float((np.abs(ours - theirs) / scale)[~both_missing].max(initial=0))


def coefficient_gaps(task: Task, fit: Any, theirs: Figures) -> dict[str, float]:
    if len(theirs["coef"]) != len(fit.coef):
        return {"columns": 1.0}
    flipped = task.kind == "logit" and fit.positive != fit.classes[1]
    errors = fit.std_error
    scale = np.abs(fit.coef) + np.nan_to_num(errors) + 1e-9
    gaps = {"coef": largest_gap(-fit.coef if flipped else fit.coef, theirs["coef"], scale)}
    if getattr(fit, "df_residual", 1) > 0:
        gaps["std_error"] = largest_gap(errors, theirs["std_error"], errors + 1e-6 * scale)
    return gaps


def means_gaps(task: Task, fit: Any, theirs: Figures) -> dict[str, float]:
    means = bh.means(fit, task.frame, task.frame.columns[1])
    scale = np.abs(means.estimate) + np.nan_to_num(means.std_error) + 1e-9
    p_values = means.pairs().tidy()["p_value"].to_numpy()
    return {
        "means": largest_gap(means.estimate, theirs["means"], scale),
        "means_error": largest_gap(
            means.std_error, theirs["means_error"], means.std_error + 1e-6 * scale
        ),
        "pairs_p_value": largest_gap(p_values, theirs["pairs_p_value"], 1),
    }


def smooth_gaps(task: Task, fit: Any, theirs: Figures) -> dict[str, float]:
    smooths, model = fit.smooths(), fit._model
    bounds = fit.predict_interval(task.frame.dropna().head(50), kind="confidence").to_numpy().T
    _, low, high = map(model.link.apply, bounds)
    errors, given = (high - low) / 2 / stats.t.ppf(0.975, model.wald.df), theirs["link_error"]
    if task.has_classes:  # a probability this near 0 or 1 has lost the digits of its log odds
        errors = np.where(np.abs([low, high]).max(axis=0) > 20, given, errors)
    return {
        "edf": largest_gap(smooths["edf"].to_numpy(), theirs["edf"], theirs["edf"]),
        "smooth_p_value": largest_gap(smooths["p_value"].to_numpy(), theirs["smooth_p_value"], 1),
        "link_error": largest_gap(errors, given, given),
    }


def differences(task: Task, fit: Any, theirs: Figures) -> dict[str, float]:
    """Return each compared figure's largest difference, on a scale where 1 is gross."""
    head, gaps = task.frame.dropna().head(50), {}
    if "deviance" in theirs:
        gaps["deviance"] = largest_gap(
            np.array([fit.deviance]), theirs["deviance"], 1 + theirs["deviance"]
        )
    if "n_obs" in theirs:
        gaps["n_obs"] = abs(fit.nobs - theirs["n_obs"][0])
    if "proba" in theirs:
        gaps["proba"] = largest_gap(fit.predict_proba(head).T.ravel(), theirs["proba"], 1)
    if "predict" in theirs:
        scale = np.abs(theirs["predict"]).max() or 1
        gaps["predict"] = largest_gap(fit.predict(head), theirs["predict"], scale)
    if "coef" in theirs:
        gaps |= coefficient_gaps(task, fit, theirs)
    if "means" in theirs:
        gaps |= means_gaps(task, fit, theirs)
    if "df" in theirs:
        df = fit.tidy()["df"].to_numpy()
        gaps["df"] = largest_gap(np.where(np.isnan(fit.coef), np.nan, df), theirs["df"], df)
    if "edf" in theirs:
        gaps |= smooth_gaps(task, fit, theirs)
    if "criterion" in theirs:
        gaps["criterion"] = abs(criterion_excess(fit, theirs))
    tolerance = TOLERANCES.get(task.kind, TOLERANCE)
    return {key: gap for key, gap in gaps.items() if not gap <= tolerance}


def criterion_excess(fit: Any, theirs: Figures) -> float:
    """Return how far -2 log-likelihood is above R's, scaled down where it is in the millions."""
    given = theirs["criterion"][0]
    return float((fit._model.reml.criterion - given) / (1 + 1e-7 * abs(given)))


def variance_explanation(
    task: Task, fit: Any, theirs: Figures, gaps: dict[str, float]
) -> str | None:
    """Explain a mismatch in a model whose variances or penalties are searched for."""
    excess = gaps["excess"] = criterion_excess(fit, theirs)
    differing = set(gaps) - {"excess"}
    if "edf" in theirs and re.search(r"No estimate for 's\(", " ".join(fit.notes)):
        # The criteria cannot be compared: their constants depend on which column is dropped.
        return None if "predict" in gaps else "a smooth's line is collinear: the same predictions"
    if agrees_with_care(task, fit, theirs):
        return "mgcv loses a penalty's small eigenvalues, and agrees once they are rescaled"
    if differing == {"criterion"}:  # the same fit, so this is no sign of a better one
        is_poisson = np.isinf(getattr(fit, "theta", 0)) and abs(excess) < 0.01
        return "theta is infinite: R's likelihood has rounding" if is_poisson else None
    if excess < -CRITERION_TOLERANCE:
        return "R stops short: its objective is worse"
    if excess < 0 and theirs.get("singular", [0])[0] and "predict" not in differing:
        return "R stops short: its objective is worse"  # held at a bound, just beside the minimum
    if excess < CRITERION_TOLERANCE and all(gaps[key] < 0.01 for key in differing):
        return "a flat criterion: the same minimum, and figures within 1%"
    return None


def agrees_with_care(task: Task, fit: Any, theirs: Figures) -> bool:
    """Say whether the fit matches once R's figures are replaced by its more careful ones."""
    careful = {key.removeprefix("careful_"): x for key, x in theirs.items() if "careful_" in key}
    return bool(careful) and not differences(task, fit, theirs | careful)


def passes_through_every_row(task: Task, fit: Any) -> bool:
    """Say whether the predictions are the responses, to ten digits of the largest."""
    rows = task.frame.dropna()
    response = rows.iloc[:, 0].to_numpy(float)
    residuals = response - fit.predict(rows, unseen="missing")
    return bool(np.nanmax(np.abs(residuals)) <= 1e-10 * np.abs(response).max())


def quantile_explanation(
    task: Task, fit: Any, theirs: Figures, gaps: dict[str, float]
) -> str | None:
    """Explain a mismatch in a quantile fit whose loss is R's."""
    if not np.isclose(fit.pinball, theirs["pinball"][0], 1e-9, 1e-12):
        return None
    if "coef" in gaps:
        return None if fit.is_unique else "a quantile is not unique: the same loss"
    if "too few or too tied" in " ".join(fit.notes) or "Powell" in str(fit):
        return "a quantile's rows are too few or too tied for nid"
    if theirs["tied"][0]:
        return "a quantile's errors come from fits that are not unique"
    if agrees_with_care(task, fit, theirs):
        return "R's nid loses digits, or takes 1.5e-8 from each gap, and agrees without that"
    return None


def explanation(task: Task, fit: Any, theirs: Figures, gaps: dict[str, float]) -> str | None:
    """Name the deliberate difference, listed in docs/coming-from.md, that explains a mismatch."""
    if "criterion" in theirs:
        return variance_explanation(task, fit, theirs, gaps)
    notes = " ".join(fit.notes)
    if "rows are fitted exactly" in notes or (
        "is exact" in notes and passes_through_every_row(task, fit)
    ):
        return "exact fit: errors are rounding"
    if "pinball" in theirs:
        return quantile_explanation(task, fit, theirs, gaps)
    if "clustered error is only rounding" in notes and set(gaps) <= {"coef", "std_error"}:
        ours, given = np.r_[fit.coef, fit.std_error], np.r_[theirs["coef"], theirs["std_error"]]
        if np.allclose(np.nan_to_num(ours), np.nan_to_num(given), TOLERANCE, 1e-9):
            return "clustered errors that are rounding: NaN"
    if agrees_with_care(task, fit, theirs):
        return "R loses digits, and agrees when worked out with care"
    if set(gaps) == {"std_error"}:
        given = np.isfinite(fit.std_error + theirs["std_error"])
        alike = np.allclose(fit.std_error[given], theirs["std_error"][given], TOLERANCE, 0)
        if alike and "only one or two clusters" in notes:
            return "errors rest on one or two clusters: NaN"
        apart = ~np.isclose(fit.std_error, theirs["std_error"], TOLERANCE, 0, equal_nan=True)
        if (
            task.kind == "ordinal"
            and (fit.std_error[apart] > 1e3).all()
            and all("|" in term for term in np.array(fit.terms)[apart])
        ):
            return "a cutpoint could lie anywhere in a gap: both errors are huge"
        if theirs.get("deviance", [1])[0] < 1e-9:
            return "exact fit: errors are rounding"
    if task.kind == "lda":
        rows = task.frame.dropna()
        x = bh.model_matrix(fit.formula, rows).to_pandas().iloc[:, 1:]
        within = x - x.groupby(rows.iloc[:, 0].to_numpy()).transform("mean")
        if 1e-10 < np.linalg.svd(within / np.linalg.norm(within, axis=0))[1].min() < 1e-4:
            return "MASS drops a direction that is not quite collinear"
    if task.kind == "naive_bayes":
        rows = task.frame.dropna()
        numbers = [c for c in rows.columns[1:] if is_number(rows[c])]
        spreads = rows.groupby(rows.columns[0])[numbers].std()
        if not (spreads > 1e-4 * rows[numbers].std()).all(axis=None):
            return "a class has no variance: floored"
    if (best := theirs.get("objective", theirs.get("deviance"))) is None:
        return None
    excess = gaps["excess"] = (objective(task, fit, theirs) - best[0]) / (best[0] + 1)
    if excess < 1e-6 and "Separation" in notes:
        return "separated: R stops short of the limit"
    # A barrier keeps each mean on the boundary 1e-8 of the way to the mean response.
    if found := re.search(r"on the boundary.* of ([\d,]+) row", notes):
        typical = 1 if task.has_classes else task.frame.dropna().iloc[:, 0].mean()
        if excess < 1e-7 + 2e-8 * int(found[1].replace(",", "")) * typical / (best[0] + 1):
            return "a maximum on the boundary"
    if abs(excess) < 1e-10 and task.kind == "ordinal" and np.isnan(theirs["std_error"]).all():
        return "clm finds its Hessian singular, and gives no errors"
    if excess < -1e-12:
        if "coef" in theirs and np.isnan(theirs["coef"]).sum() > np.isnan(fit.coef).sum():
            return "R drops a column that is not quite collinear, and fits worse"
        return "R stops short: its objective is worse"
    if excess > 1e-6 and task.options.get("family") == "inverse_gaussian":
        rows = task.frame.dropna()
        if theirs["overshoot"][0] > max(10, 2 * fit.predict(rows).max() / rows.iloc[:, 0].max()):
            return "R reaches a higher peak, whose means are further beyond any response"
    if (task.options.get("family"), task.options.get("link")) == ("gaussian", "inverse"):
        rows = task.frame.dropna()
        eta = bh.model_matrix(fit.formula, rows).to_numpy() @ np.nan_to_num(theirs["coef"])
        if eta.min() < 0 <= rows.iloc[:, 0].min():
            return "R crosses the inverse link's pole, and gives a negative mean"
    return None


def groups_of(task: Task) -> list[str]:
    return [name for name in task.frame if re.search(rf"[|/] ?`{re.escape(name)}`", task.formula)]


def spans(x: pd.DataFrame, y: np.ndarray) -> bool:
    """Say whether an intercept and the columns, with labels as indicators, leave nothing of y."""
    x = pd.get_dummies(x, dtype=float).to_numpy(float)
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    x /= np.maximum(np.abs(x).max(axis=0), 1e-300)
    return bool(np.linalg.norm(y - x @ np.linalg.lstsq(x, y)[0]) <= 1e-6 * np.linalg.norm(y))


def is_fitted_exactly(task: Task) -> bool:
    """Say whether the predictors, with any groups taken as factors, leave no residual."""
    rows = task.frame.dropna()
    y = rows.iloc[:, 0]
    y = (y == y.iloc[0] if task.has_classes else y).to_numpy(float)
    if task.options.get("family") == "gamma":
        y = np.log(y)
    return spans(rows.iloc[:, 1:].astype(dict.fromkeys(groups_of(task), str)), y)


def refusal_verdict(task: Task, answer: dict[str, Any], message: str) -> str:
    """Name the reason for refusing what R fits, if the rows or R's own figures bear it out."""
    if "criterion" in answer and re.search("response exactly|Separation|not converge", message):
        errors = np.array(answer.get("largest_error", answer.get("std_error")), float)
        if is_fitted_exactly(task):
            return "refused: an exact fit has no variances"
        if "Separation" in message and not np.nanmax(errors, initial=0) < 100:
            return "refused: separated, where R's errors are huge"
    rows = task.frame.dropna()
    if "fixed effects bias" in message and "conditional" not in answer:
        most_levels = rows.iloc[:, -task.options["effects"] :].nunique().max()
        if len(rows) < 10 * most_levels:
            return "refused: a binomial fit with under ten rows a level"
    if found := re.search("already give each level of '(.+?)' its own", message):
        fixed = rows.iloc[:, 1:].drop(columns=groups_of(task))
        if found[1] in rows and spans(fixed, pd.get_dummies(rows[found[1]]).to_numpy(float)):
            return "refused: the fixed terms span a random factor"
    return next((name for words, name in REFUSALS.items() if words in message), "DISAGREE")


def outcome(task: Task, answer: dict[str, Any]) -> tuple[str, str]:
    arguments = task.arguments
    if all(value is None for values in answer.values() for value in values):
        answer = {"error": "every figure is NaN"}
    if task.kind == "elastic_net":
        arguments["penalty"] = answer.get("penalty", [0.01])[0]
    try:
        fit = bh.fit(task.formula, task.frame, **arguments)
        if "error" in answer:
            return "only R refuses", answer["error"]
        theirs = {key: np.array(values, float) for key, values in answer.items()}
        if task.kind == "elastic_net" and task.has_classes:
            events = theirs.pop("predict")
            theirs["proba"] = (
                np.r_[1 - events, events] if task.options["family"] == "binomial" else events
            )
        gaps = differences(task, fit, theirs)
    except bh.BetahatError as refusal:
        message = str(refusal)
        return "both refuse" if "error" in answer else refusal_verdict(
            task, answer, message
        ), message
    if not gaps:
        return "agree", ""
    verdict = explanation(task, fit, theirs, gaps) or "DISAGREE"
    return verdict, f"{ {key: float(f'{gap:.2g}') for key, gap in gaps.items()} } {fit.notes}"
