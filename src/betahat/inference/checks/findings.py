"""What `check` reports, and the standard of evidence that its tests share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from betahat.base.display import Displayed, Summary, frame
from betahat.design import Encoding

# For unequal variances, where no other standard errors can be had.
MODEL_THE_VARIANCE = "Try weights, a transformed response or another family=."

if TYPE_CHECKING:
    import polars as pl

# The significance level of each kind of test, Bonferroni-corrected over its columns or rows. Most
# stay well below it, which keeps the rate of fits with any false alarm under 2%.
ALPHA = 0.003
# The level of a confirming sandwich test, whose only job is to show that no few rows are the cause.
SANDWICH_ALPHA = 0.01
MOST_NAMED = 3  # columns or terms, for each kind of finding


@dataclass(frozen=True)
class Finding:
    """One thing that may be wrong with a fit."""

    kind: str
    message: str
    advice: str
    columns: tuple[str, ...] = ()  # columns or terms; none for the fitted values
    rows: tuple[int, ...] = ()  # the worst, by place in the data from 0; messages count from 1

    def __str__(self) -> str:
        return f"{self.message} {self.advice}"


def with_advice(
    found: Mapping[str, list[Finding]], advice: Mapping[str, str]
) -> dict[str, list[Finding]]:
    """Give some kinds of finding other advice, for a model that the usual does not suit."""
    return {
        kind: [replace(finding, advice=advice.get(kind, finding.advice)) for finding in findings]
        for kind, findings in found.items()
    }


@dataclass(frozen=True, eq=False, repr=False)
class Checks(Displayed):
    """The findings of `check`."""

    formula: str
    findings: tuple[Finding, ...]
    checked: tuple[str, ...]  # the kinds that were looked for
    notes: tuple[str, ...] = ()

    @property
    def kinds(self) -> list[str]:
        """The kinds that were found."""
        return list(dict.fromkeys(finding.kind for finding in self.findings))

    @property
    def looked_at_model(self) -> bool:
        """Whether anything was checked but the rows that the fit dropped."""
        return any(kind != "dropped_rows" for kind in self.checked)

    def tidy(self) -> "pl.DataFrame":
        """Return a row for each finding: `kind`, `columns`, `rows`, `message` and `advice`."""
        import polars as pl

        types = {
            "kind": pl.String(),
            "columns": pl.List(pl.String),
            "rows": pl.List(pl.Int64),
            "message": pl.String(),
            "advice": pl.String(),
        }
        return frame({name: [getattr(f, name) for f in self.findings] for name in types}).cast(
            pl.Schema(types)
        )

    def summary(self) -> Summary:
        """Describe the findings as `print` shows them."""
        facts = [("Looked at", _in_words(self.checked) or "nothing")]
        if self.findings or self.looked_at_model:
            facts.append(("Found", _in_words(self.kinds) or "nothing of concern in these"))
        if not self.looked_at_model:
            facts.append(("Not checked", "the model itself"))
        return Summary(
            f"Checks: {self.formula}", facts, notes=[*map(str, self.findings), *self.notes]
        )


def _in_words(kinds: Sequence[str]) -> str:
    return ", ".join(kind.replace("_", " ") for kind in kinds)


def takes_vcov(design: Encoding) -> bool:
    """Whether advice may name `vcov=`, which smooths and a survey's design rule out."""
    return not (design.smooths or design.roles.is_survey)
