"""The model file: a few lines that say what it is, then the fit's fields."""

import hashlib
import json
from dataclasses import replace
from typing import Any, cast, get_type_hints

import numpy as np

from betahat import __version__
from betahat.base.errors import BetahatError, listing
from betahat.base.keywords import checks_keywords
from betahat.base.soundness import Damage, require
from betahat.design.reader import needed_labels
from betahat.models.registry import MODELS, entry
from betahat.results.fit import Fit, as_fit
from betahat.results.grouped import GroupedModel
from betahat.results.model import Model
from betahat.results.recalibration import RecalibratedClassifier, RecalibratedModel
from betahat.store.destinations import FilePath, path_text, replacing, require_model_or_nothing
from betahat.store.records import Codec, codec
from betahat.store.soundness import require_sound
from betahat.store.upgrades import VERSION, upgrade

FORMAT = "betahat-model"

_RECALIBRATED = RecalibratedModel | RecalibratedClassifier
_NOT_A_MODEL = "is not a betahat model. Give a file written by bh.save or by `betahat fit --save`."
_HOLDS_ROWS = "This file holds the training rows. Share it as you would the data."
_GET_ANOTHER = "Copy it again, or refit the model and save it."


@checks_keywords
def save(fit: Fit, path: FilePath) -> None:
    """Write a fit to a JSON file, from which `load` restores it exactly.

    The file holds no code, and no training rows unless the model is KNN. If writing fails, an
    existing file is left as it was.

    Parameters
    ----------
    fit : Fit
        Any fitted model, with any threshold from `with_threshold`.
    path : str or path
        Where to write. An existing file is replaced only if it is a saved model.

    Examples
    --------
    >>> import tempfile
    >>> import betahat as bh
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bh.save(bh.ols("mpg ~ weight", "example:auto"), f"{folder}/mpg.json")
    ...     bh.load(f"{folder}/mpg.json").formula
    'mpg ~ weight'
    """
    if isinstance(fit, Fit) and fit.model not in MODELS:
        raise BetahatError(
            f"{fit._model.title} is a scikit-learn estimator, and a model file holds no code. "
            "Keep the fit with pickle or joblib, or save one of betahat's own models."
        )
    if not isinstance(fit, Fit):
        raise BetahatError(
            f"save takes a fitted model and then a path, but was given a {type(fit).__name__}."
        )
    require_model_or_nothing(path)
    try:
        saved = _write(fit._model)
    except TypeError as error:
        raise BetahatError(f"This fit cannot be saved: {error}.") from None
    heading = {
        "format": FORMAT,
        "version": VERSION,
        "model": fit.model,
        "formula": fit.formula,
        **({"privacy": _HOLDS_ROWS} if fit._model.holds_rows else {}),
        "written_by": f"betahat {__version__}",
        "sha256": checksum(saved),
    }
    lines = [*_lines(heading, "  "), '  "fit": {\n' + ",\n".join(_lines(saved, "    ")) + "\n  }"]
    with replacing(path) as stream:
        stream.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


@checks_keywords
def load(path: FilePath) -> Fit:
    """Read a fit that `save` wrote. Nothing in the file is run as code.

    Parameters
    ----------
    path : str or path
        The model file. One that is damaged, or from a newer format, is refused.

    Returns
    -------
    Fit
        It prints, predicts and tests as the saved fit did.
    """
    name = path_text(path)
    document = _read_document(name)
    try:
        require(document.get("sha256") == checksum(document.get("fit")), "its checksum is wrong")
        with np.errstate(all="ignore"):
            fit = _read(
                document["model"], upgrade(document["model"], document["fit"], document["version"])
            )
        require(document.get("formula") == fit.formula, "its heading has another formula")
        require(document["model"] == fit.name, "its heading has another model")
    except Exception as error:  # whatever a record trips over, the cause is in the file
        known = isinstance(error, Damage | BetahatError)
        problem = str(error).partition("\n")[0][:200] if known else "its parts do not fit together"
        raise BetahatError(f"{name!r} is damaged: {problem.rstrip('.')}. {_GET_ANOTHER}") from error
    return as_fit(fit)


def _write(fit: Model) -> Any:
    """Turn a model into JSON values. Of fits by group, those made alone are models of their own."""
    fit = _for_saving(fit)
    if fit.has("recalibration"):
        return codec(_RECALIBRATED).write(fit)
    if not fit.design.by:
        return codec_of(fit.name).write(fit)
    alone = [[group, _write(own)] for group, own in cast(GroupedModel, fit).alone.items()]
    return codec(GroupedModel).write(fit) | {"alone": alone}


def _read(model: str, saved: Any) -> Model:
    """Undo `_write`, and check the result."""
    if "alone" not in saved:
        own = codec(_RECALIBRATED) if "n_recalibrated" in saved else codec_of(model)
        fit: Model = own.read(saved)
    else:
        alone = {codec(int).read(group): _read(model, x) for group, x in saved.pop("alone")}
        fit = replace(codec(GroupedModel).read(saved), alone=alone)
    require_sound(fit)
    return fit


def codec_of(model: str) -> Codec:
    """Work out how to save the record that a registered model is fitted as."""
    fit_rows = entry(model).fit_rows
    return codec(get_type_hints(getattr(fit_rows, "func", fit_rows))["return"])


def checksum(saved: object) -> str:
    """Digest JSON values, whatever their spacing and the order of their keys."""
    text = json.dumps(saved, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _for_saving(fit: Model) -> Model:
    """Drop unused labels and fix the profile, in a model and in any that it is made of."""
    design = fit.design
    fields = {
        name: replace(field, declared=needed_labels(design, name))
        for name, field in design.fields.items()
    }
    inner: dict[str, Any] = {
        name: tuple(map(_for_saving, models)) for name, models in fit.inner_models().items()
    }
    return replace(fit, design=replace(design, fields=fields), saved_profile=fit.profile, **inner)


def _lines(values: dict[str, Any], indent: str) -> list[str]:
    return [f'{indent}"{key}": {json.dumps(item, allow_nan=False)}' for key, item in values.items()]


def _read_document(name: str) -> dict[str, Any]:
    """Parse a file, and check that its heading is one this release can read."""
    try:
        with open(name, "rb") as stream:
            start = stream.read(4096)
            # A large data file given by mistake is refused unread.
            document = json.loads(start + stream.read()) if b"{" in start[:64] else None
    except OSError as error:
        raise BetahatError(f"The model file {name!r} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError, MemoryError):
        if FORMAT.encode() in start:
            raise BetahatError(
                f"{name!r} is damaged: it is cut short or is not valid JSON. {_GET_ANOTHER}"
            ) from None
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BetahatError(f"{name!r} {_NOT_A_MODEL}")
    version, model = document.get("version"), document.get("model")
    if type(version) is int and version > VERSION:
        raise BetahatError(
            f"{name!r} is from a newer betahat: its format is version {version}, and this release "
            f"reads up to version {VERSION}. Upgrade betahat."
        )
    if type(version) is not int or version < 1 or not isinstance(model, str):
        raise BetahatError(f"{name!r} is damaged: it has no version or no model. {_GET_ANOTHER}")
    if model not in MODELS:
        raise BetahatError(
            f"{name!r} holds a model called {model[:50]!r}, but this release knows only "
            f"{listing(MODELS, 20)}. Upgrade betahat."
        )
    return document
