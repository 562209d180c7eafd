"""Results for stdout and messages for stderr, in a shell user's terms."""

import codecs
import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from datetime import date
from typing import IO, TYPE_CHECKING, Any

from betahat.base.display import Grid, Summary, printable
from betahat.store.destinations import replacing

LENIENT = "betahat.lenient"  # an error handler for streams that cannot encode everything

_flags: ContextVar[Mapping[str, str]] = ContextVar("flags")

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PYTHON = re.compile(
    rf"""
    (?P<both>bh\.\w+\((?:{_QUOTED}|[^()'"])*\)\ or\ (?=--))  # spelled both ways already
    | (?<!\w){_QUOTED} | `[^`]*` | \w\([^()]*\)              # a user's text, or a call
    | (?<![\w-])(?P<name>\w+)=(?!=)(?P<value>{_QUOTED}|-?\w+(?:\.\d+)?)?
    """,
    re.VERBOSE,
)

if TYPE_CHECKING:
    from betahat.assess.cross_validation.compare import Comparison
    from betahat.assess.evaluation_result import Evaluation
    from betahat.results.fit import Fit
    from betahat.results.model import Model


@contextmanager
def using_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Set the flag that stands for each Python keyword while a command runs."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)


def with_flags(message: str) -> str:
    """Respell the keywords in a message: `firth=True` as `--firth`, `k=9` as `--k 9`."""
    flags = _flags.get({})

    def respell(match: re.Match[str]) -> str:
        flag, value = flags.get(match["name"]), match["value"]
        if match["both"]:
            return ""
        if flag is None:
            return match[0]
        if value == "False":
            return f"--no-{flag[2:]}"
        return flag if value in (None, "True") else f"{flag} {value}"

    return _PYTHON.sub(respell, message)


def say(kind: str, message: str) -> None:
    """Write a message to stderr."""
    if sys.stderr is not None:
        lines = map(printable, with_flags(message).split("\n"))
        print(f"{kind}: " + "\n".join(lines), file=sys.stderr, flush=True)


def show(*summaries: Summary) -> None:
    """Write results to stdout as tables."""
    shown = (replace(each, notes=[*map(with_flags, each.notes)]) for each in summaries)
    print(*shown, sep="\n\n", flush=True)


def show_json(result: object) -> None:
    """Write a result to stdout as strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_strict(result), indent=2, allow_nan=False), flush=True)


def opened(path: str) -> AbstractContextManager[IO[bytes]]:
    """Open the file of `--output`, or stdout if it is "-"."""
    return nullcontext(sys.stdout.buffer) if path == "-" else replacing(path)


def evaluation_as_json(judged: "Evaluation") -> dict[str, Any]:
    """Return an evaluation's metrics, notes and tables."""
    result = {
        "glance": {"nobs": judged.nobs, "n_dropped": judged.n_dropped, **judged.metrics},
        **tidy_and_notes(judged),
    }
    if judged.confusion is not None:
        result["confusion"] = judged.confusion.matrix
    if judged.roc is not None:
        result["gains"] = rows_of(judged.roc.deciles().columns)
    if judged.roc or judged.amounts:
        result["deciles"] = rows_of(judged.decile_columns())
    if judged.by is not None:
        result["groups"] = rows_of(judged.group_columns())
    if judged.scale_name is not None:
        result["scale"] = "original"
    return result


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Turn columns of equal length into a list of rows."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _strict(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    if isinstance(value, date):
        return value.isoformat()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _nearest_ascii(error: UnicodeError) -> tuple[str, int]:
    """Write ² as 2, and what has no such form as an escape."""
    assert isinstance(error, UnicodeEncodeError)
    plain = unicodedata.normalize("NFKC", error.object[error.start : error.end])
    return plain.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(LENIENT, _nearest_ascii)


def as_ratios(fitted: "Fit") -> tuple[Summary, dict[str, Any]]:
    """Return the summary, and the parts of the JSON result, with the estimates exponentiated."""
    import numpy as np

    from betahat.results.fit import as_fit
    from betahat.results.linear_fits import linear_model_of
    from betahat.results.summaries import coefficient_grid
    from betahat.results.wald_tests import ratios_if_asked

    model = linear_model_of(as_fit(fitted._model.predictor), "--exponentiate", absorbed=True)
    columns, summary = ratios_if_asked(model, fitted._model.tidy_columns(), True), fitted.summary()
    caption = f"Exponentiated, so that each slope is its {model.ratio}"
    if model.has("wald"):
        grid = replace(
            coefficient_grid(columns, model.covariance),
            caption=f"{caption}; std_error is not",
        )
    else:
        kept = np.flatnonzero(model.coef)
        grid = Grid({name: [own[k] for k in kept] for name, own in columns.items()}, caption)
    parts = {"tidy": rows_of(columns), "ratio": model.ratio}
    return replace(summary, grids=[grid, *summary.grids[1:]]), parts


def fit_as_json(fitted: "Fit") -> dict[str, Any]:
    """Give a fit as a JSON result."""
    model = fitted._model
    result = {**model_fields(fitted), "glance": model.statistics(), **tidy_and_notes(model)}
    return result | {name: rows_of(table) for name, table in model.other_tables().items()}


def model_fields(fitted: "Fit") -> dict[str, Any]:
    """Say which model a JSON result is about."""
    from betahat.results.model import has_classes

    names = {"model": fitted.model, "formula": fitted.formula}
    if not has_classes(model := fitted._model.predictor):
        return names
    return names | {
        "classes": model.classes,
        "positive": model.positive,
        "threshold": model.threshold,
    }


def tidy_and_notes(result: "Model | Evaluation | Comparison") -> dict[str, Any]:
    """Give the parts that every JSON result has."""
    rows, notes = rows_of(result.tidy_columns()), map(with_flags, result.notes)
    return {"tidy": rows, "notes": list(notes)}
