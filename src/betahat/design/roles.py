"""The options that say how rows are taken: weights, counts, clusters, strata and imputation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.base.arrays import Floats, as_python
from betahat.base.errors import FormulaError
from betahat.base.options import OPTIONS, check_options
from betahat.design.expressions import evaluate
from betahat.formula import Call, Expr, bind, parse_expression
from betahat.sources.batch import Batch


@dataclass(frozen=True)
class Roles:
    """The shared options that a design keeps; `base/options.py` describes each."""

    weights: str | None = None
    counts: str | None = None
    trials: str | None = None
    cluster: str | None = None
    paired: bool = False  # `trials` is no column, but the sum of successes and failures
    crossed: tuple[str, ...] = ()  # further columns of clusters, which count only with `cluster`
    impute: bool = False
    lump: int | None = None
    sampled: bool = False  # `weights` were given as sampling_weights=
    strata: str | None = None
    # The columns by whose groups to fit. Once that is done, the design's group term has them.
    by: tuple[str, ...] = field(default=(), metadata={"saved": False})

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Roles":
        """Check a model's options, and keep those that say how rows are taken."""
        if not options:
            return NO_ROLES
        check_options(options)
        kept = {name: as_python(x) for name, x in options.items() if name in _ROLES}
        if isinstance(cluster := kept.get("cluster"), list | tuple):
            kept |= {"cluster": cluster[0], "crossed": tuple(cluster[1:])}
        if (sampling_weights := options.get("sampling_weights")) is not None:
            kept |= {"weights": as_python(sampling_weights), "sampled": True}
        kept["impute"] = bool(kept.get("impute"))
        by = options.get("by")
        return cls(**kept, by=(by,) if isinstance(by, str) else tuple(by or ()))

    @property
    def clusters(self) -> tuple[str, ...]:
        """The columns of clusters."""
        return () if self.cluster is None else (self.cluster, *self.crossed)

    @property
    def is_survey(self) -> bool:
        """Whether standard errors follow a sampling design."""
        return self.sampled or self.strata is not None

    def cluster_columns(self, *names: str) -> tuple[str, ...]:
        """List the columns that tell clusters apart, since each stratum may reuse their labels."""
        return names if self.strata is None else (self.strata, *names)

    def options(self) -> dict[str, Any]:
        """Return the keywords that give a model these roles."""
        own = {name: x for name, default in _ROLES.items() if (x := getattr(self, name)) != default}
        if self.paired:
            del own["trials"]
        if self.sampled and self.weights:
            own[self.keyword("weights")] = own.pop("weights")
        return own | {"cluster": list(self.clusters)} if len(self.clusters) > 1 else own

    def for_estimates(self) -> "Roles":
        """Return these roles less those that bear only on standard errors."""
        unused = (name for name in _ROLES if not OPTIONS[name].changes_estimates)
        return replace(self, **{name: _ROLES[name] for name in unused})

    def named(self) -> dict[str, str]:
        """Return the roles in use that name columns, with those columns."""
        return self._named.copy()

    @cached_property
    def _named(self) -> dict[str, str]:
        crossed = {f"cluster {at}": name for at, name in enumerate(self.clusters[1:], 2)}
        keys = {f"by {at}": name for at, name in enumerate(self.by, 1)}
        return self._columns(_AMOUNTS) | self._columns(_LABELS) | crossed | keys

    def weight_columns(self) -> dict[str, str]:
        """Return the roles that are amounts, for which zero leaves a row out."""
        return self._columns(_AMOUNTS) if self._named else {}

    def keyword(self, role: str) -> str:
        """Return the option by which the user gave a role."""
        return "sampling_weights" if role == "weights" and self.sampled else role

    def labels(self) -> list[str]:
        """List the columns that group rows, whose values are labels even if they are numbers."""
        return [*self._columns(_LABELS).values(), *self.clusters[1:], *self.by]

    def imputation_options(self) -> dict[str, Any]:
        """Return the keywords `impute` and `lump`, where they are in use."""
        return {name: x for name, x in (("impute", self.impute), ("lump", self.lump)) if x}

    def _columns(self, roles: Iterable[str]) -> dict[str, str]:
        found = {role: name for role in roles if (name := getattr(self, role)) is not None}
        if self.paired:
            found.pop("trials", None)
        return found


_ROLES = {name: x.default for name, x in OPTIONS.items() if hasattr(Roles, name) and name != "by"}
_AMOUNTS = [name for name in _ROLES if OPTIONS[name].column == "amount"]
_LABELS = [name for name in _ROLES if OPTIONS[name].column == "labels"]
NO_ROLES = Roles()


def amount(batch: Batch, name: str | None) -> Floats | None:
    """Return a column of weights, counts or trials as floats, if there is one."""
    if name is None:
        return None
    if name in batch.columns:
        return np.asarray(batch.columns[name], np.float64)
    return np.asarray(evaluate(parse_expression(name), batch, {}))  # see `Roles.paired`


def is_pair(response: Expr) -> bool:
    """Whether a response gives successes and failures."""
    return isinstance(response, Call) and response.function == "cbind"


def with_trials(response: Expr, roles: Roles) -> Roles:
    """Make the sum of successes and failures the number of trials, if the response gives them."""
    if roles.paired or not is_pair(response):
        return roles
    if roles.trials is not None:
        raise FormulaError(f"{response.text} already gives the trials. Leave out trials=.")
    assert isinstance(response, Call)
    return replace(
        roles, trials=Call("I", (Call("+", bind(response).operands),)).source, paired=True
    )


def refuse_pair(response: Expr) -> None:
    """Refuse successes and failures, for a model that takes no trials."""
    if is_pair(response):
        raise FormulaError(
            f"{response.text} gives successes and failures, which only logit and the binomial "
            "families of glm take. To model several responses, fit one at a time."
        )
