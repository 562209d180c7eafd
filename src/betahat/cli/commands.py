"""The list of commands. Each reaches the library through `bh`, which imports only what is used."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option, Typer

import betahat as bh
from betahat.base.display import Grid, Summary
from betahat.cli import output
from betahat.cli.fitting import compare, fit
from betahat.cli.flags import DataArgument, FileFlags, JsonFlag, grouped
from betahat.cli.saved_models import drift, evaluate, export, predict, show

# Plain help, so that Rich is never loaded and nothing is read as its markup.
app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _examples(*lines: str) -> str:
    # \b keeps a paragraph from being rewrapped.
    return "\b\nExamples:\n" + "\n".join(f"  betahat {line}" for line in lines)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"betahat {bh.__version__}", flush=True)
        raise Exit


@app.callback(
    epilog=_examples(
        'fit "default ~ balance + income + student" example:default --save model.json',
        "evaluate model.json example:default --threshold 0.2",
        "predict model.json example:default -o scored.csv",
        'compare "Direction ~ Lag1 + Lag2" example:smarket',
    )
)
def betahat(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Linear regression and classification with R's answers, on data of any size."""


def describe(data: DataArgument, *, as_json: JsonFlag = False, reading: FileFlags) -> None:
    """Show how data is read: each column's type, gaps, and range or levels."""
    from betahat.cli.describe import Description

    found = Description.of(reading.source(data))
    if as_json:
        output.show_json(found.as_json())
    else:
        output.show(found.summary())


def examples(as_json: JsonFlag = False) -> None:
    """List the bundled data sets."""
    from betahat.sources.examples import EXAMPLES, PREFIX

    rows = [asdict(entry) | {"name": PREFIX + entry.name} for entry in EXAMPLES]
    if as_json:
        output.show_json({"examples": rows})
        return
    table = Grid({heading: [row[heading] for row in rows] for heading in rows[0]})
    attempt = ("Try", 'betahat fit "{formula}" {name}'.format(**rows[0]))
    output.show(Summary("Bundled data", grids=[table], closing=[attempt]))


# Each command, in the order of the help, with the examples that end its own.
_EXAMPLES: dict[Callable[..., None], list[str]] = {
    fit: [
        'fit "mpg ~ poly(horsepower, 2) + year" example:auto --vcov HC3 --check',
        'fit "default ~ balance + student" example:default --threshold 0.2 --save model.json',
        'fit "mpg ~ weight + year" example:auto --family gamma --exponentiate',
        'fit "ShelveLoc ~ Sales + Price" example:carseats --order Bad,Medium,Good',
        'fit "Sales ~ ." example:carseats --model lasso --rule 1se --unpenalized Price',
        'fit "Species ~ ." example:iris --model knn --k 9 --json',
    ],
    show: ["show model.json --exponentiate"],
    predict: [
        "predict model.json example:default -o scored.parquet",
        "predict model.json example:default --threshold 0.2 --unseen missing",
        "predict model.json example:default --keep student,balance --strict",
    ],
    export: ["export model.json --table loans --dialect duckdb -o score.sql"],
    evaluate: ["evaluate model.json example:default --threshold 0.2 --json"],
    compare: [
        'compare "Direction ~ Lag1 + Lag2" example:smarket --models "logit, qda, knn(k=9)"',
        'compare "mpg ~ weight" example:auto --family gamma -m glm -m "mpg ~ log(weight)"',
        'compare "default ~ ." example:default --cost-fp 1 --cost-fn 10 --save best.json',
    ],
    drift: ["drift model.json example:default --strict"],
    describe: ["describe example:carseats", 'describe example:auto --where "year > 79"'],
    examples: [],
}
for _command, _lines in _EXAMPLES.items():
    app.command(epilog=_examples(*_lines) if _lines else None)(grouped(_command))
