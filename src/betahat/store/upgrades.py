"""Bring the JSON of an older format version up to the current one, a version at a time.

A field that is new and has a default needs no step here: the reader fills it in.
"""

from typing import Any, TypeAlias

Saved: TypeAlias = dict[str, Any]


def _from_version_1(model: str, fit: Saved) -> Saved:
    # Version 1 did not mark the note that `select` adds, which now follows a fit around.
    caveats = [note for note in fit["notes"] if note.endswith("so they overstate the evidence.")]
    fit = fit | {"name": model, "caveats": caveats}
    if "basis" in fit:
        fit["basis"] = _renamed(fit["basis"], mixes="combinations", probe="null_vector")
    if "test_df" in fit:
        wald = {
            name: fit.pop(name, None) for name in ("covariance", "test_df", "errors", "unscaled")
        }
        fit["inference"] = _renamed(wald, test_df="df")
    if "saturated" in fit:
        fit["log_likelihood"] = fit.pop("saturated") - fit["deviance"] / 2
    if model == "logit":
        del fit["slots"]
        fit |= {"family_name": "binomial", "link_name": "logit"}
    return _renamed(fit, slots="class_to_equation", rss="deviance", tss="null_deviance")


def _from_version_2(model: str, fit: Saved) -> Saved:
    # Version 2 wrote out the covariance, and beside it the inverse information if that differed.
    if not fit.get("inference"):
        return fit
    wald = dict(fit["inference"])
    covariance, unscaled = wald.pop("covariance"), wald.pop("unscaled", None)
    wald |= {"inverse": {"core": unscaled or covariance}, "sandwich": unscaled and covariance}
    return fit | {"inference": wald}


def _from_version_3(model: str, fit: Saved) -> Saved:
    return _with_parts(model, _with_census_apart(_with_typed_fields(fit)))


def _from_version_4(model: str, fit: Saved) -> Saved:
    return fit  # it lacks only `open_direction`


def _with_typed_fields(fit: Saved) -> Saved:
    """Mark the columns of a text file, which version 3 shows only by a number's separator."""
    fields = fit["design"]["fields"]
    if not any((field.get("convention") or {}).get("separator") for field in fields.values()):
        return fit
    typed = {name: field | {"typed": True} for name, field in fields.items()}
    return fit | {"design": fit["design"] | {"fields": typed}}


def _with_parts(model: str, fit: Saved) -> Saved:
    """Gather a linear model's optional fields into its `parts`."""
    if "centred" not in fit:
        return fit
    fit = dict(fit)
    parts = {"wald": fit.pop("inference", None), "effects": fit.pop("effects", None)}
    deviance = {"residual": fit.pop("deviance", "NaN"), "null": fit.pop("null_deviance", "NaN")}
    if "family_name" in fit:
        names = fit.pop("family_name"), fit.pop("link_name")
        parts["family"] = [*names, fit.pop("family_parameter", "NaN")]
    if model == "ols":
        parts["family"] = ["gaussian", "identity", "NaN"]
        parts["deviance"] = deviance | {"is_squares": True}
    elif "steps" in fit:
        mle = {name: fit.pop(name) for name in {"log_likelihood", "steps", "weight_scale"} & {*fit}}
        parts |= {"deviance": deviance, "mle": mle | {"firth": bool(fit["options"].get("firth"))}}
    elif "penalty" in fit and "family" not in parts:
        fit["is_multinomial"] = True
    return fit | {"parts": parts}


def _with_census_apart(fit: Saved) -> Saved:
    """Take the counts of rows out of the design, and make its absorbed factors group terms."""
    design = dict(fit["design"])
    census = design.pop("census") | {"class_totals": design.pop("class_totals")}
    groups = [{"kind": "fixed", "grouping": factor} for factor in design.pop("absorbed", [])]
    design |= {
        "n_classes": len(census["class_totals"]),
        "ranges": census["ranges"],
        "groups": groups,
    }
    return fit | {"design": design, "census": census}


def _renamed(record: Saved, **new_names: str) -> Saved:
    return {new_names.get(name, name): value for name, value in record.items()}


_STEPS = [_from_version_1, _from_version_2, _from_version_3, _from_version_4]

VERSION = len(_STEPS) + 1


def upgrade(model: str, fit: Saved, version: int) -> Saved:
    """Return the fields that this release would have saved for the same fit."""
    for step in _STEPS[version - 1 :]:
        fit = step(model, fit)
    return fit
