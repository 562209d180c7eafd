"""What a fit with random effects or smooths finds, whatever its family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Encoding
from betahat.families.family import Family
from betahat.solvers.basis import Basis
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.search import Objective
from betahat.solvers.reml.structure import Structure, penalty_roots
from betahat.solvers.reml.system import System


@dataclass(frozen=True, eq=False)
class RandomEstimate:
    """A random term's estimates, for the user's slopes, with any intercept first."""

    covariance: Floats  # (k, k), the dispersion included
    effects: Floats  # (k, levels)
    variances: Floats  # (k, k, levels) of the effects, given the fixed coefficients
    rank: int  # of `covariance`; under k on the boundary


class Surface(NamedTuple):
    """The criterion around its minimum, for profiles."""

    parameters: Parameters
    objective: Objective
    point: Floats
    to_user: tuple[Floats, ...] = ()  # each term's `Whitening.to_user`
    has_dispersion: bool = False  # whether the last coordinate is the log of one


@dataclass(frozen=True, eq=False)
class Estimate:
    """The estimates at the maximum of the likelihood, restricted or not."""

    basis: Basis
    working: Floats  # the coefficients of its columns
    centred: Floats
    coef: Floats  # the user's, with zero for aliased columns
    unscaled: Floats  # the covariance of `working` over the dispersion; Bayesian, with smooths
    dispersion: float
    criterion: float  # -2 log likelihood
    deviance: float  # given the random effects
    restricted: bool
    random: tuple[RandomEstimate, ...]  # in the design's order
    system: System
    family: Family | None = None
    # The derivatives of the covariance in the variance parameters, and the covariance of those.
    satterthwaite: tuple[Floats, Floats] | None = None
    surface: Surface | None = None
    ml_criterion: Callable[[], float] | None = None  # finds the least one by ML, with no pass

    @classmethod
    def of(
        cls,
        design: Encoding,
        basis: Basis,
        structure: Structure,
        system: System,
        effects: Floats,
        working: Floats,
        **fields: Any,
    ) -> "Estimate":
        """Put a solution in the user's columns. The system must have the fixed columns."""
        random = random_estimates(structure, system, effects, fields["dispersion"])
        centred, coef = basis.to_design(working), basis.to_design(working, design)
        fields = {"unscaled": system.fixed_inverse, "random": random, **fields}
        if design.smooths and len(basis.replaced):
            # A penalty's determinant, unlike the likelihood, changes when columns are combined.
            given = np.vstack(penalty_roots(design))[:, basis.kept]
            fields["criterion"] += _log_volume(np.vstack(system.parameters.roots)) - _log_volume(
                given
            )
        return cls(basis, working, centred, coef, system=system, **fields)

    @property
    def point(self) -> Floats:
        """The variance parameters, in the search's coordinates."""
        return self.system.point

    @cached_property
    def information(self) -> Floats:
        """X'WX with the random effects eliminated; `unscaled` times it has the edf as diagonal."""
        return self.system.information

    @property
    def random_df(self) -> float:
        """The effective degrees of freedom of all the random effects."""
        parameters, projected = self.system.parameters, self.system.projected(True)
        dfs = [
            np.vdot(projected[term.factor][term.effects, term.effects].sum(axis=2), root @ root.T)
            for term, root in zip(parameters.terms, parameters.term_roots(self.point), strict=True)
        ]
        return float(sum(dfs))

    def sensitivities(self) -> tuple[Floats, ...]:
        """Return the derivatives of each term's effects in `working`, as (k, working, levels)."""
        structure, slopes = self.system.products.structure, self.system.sensitivities()
        pairs = zip(structure.terms, structure.to_user, strict=True)
        return tuple((to_user @ term.of(slopes)).swapaxes(0, 1) for term, to_user in pairs)


def _log_volume(root: Floats) -> float:
    """Return the log of the product of the positive eigenvalues of root'root."""
    return float(2 * np.log(np.linalg.svd(root, compute_uv=False)).sum())


def random_estimates(
    structure: Structure, system: System, effects: Floats, dispersion: float
) -> tuple[RandomEstimate, ...]:
    """Return each random term's estimates, given the vector of all effects."""
    variances, roots = system.conditional_variances(), system.parameters.term_roots(system.point)
    found = []
    for term, root, to_user in zip(structure.terms, roots, structure.to_user, strict=True):
        own = variances[term.factor][term.effects, term.effects]
        spread = dispersion * np.kron(to_user, to_user) @ own.reshape(term.width**2, -1)
        covariance = dispersion * (to_user @ root) @ (to_user @ root).T
        rank = int(np.linalg.matrix_rank(root))
        modes = to_user @ term.of(effects) if rank else np.zeros(own.shape[1:])
        found.append(
            RandomEstimate(covariance, modes, spread.reshape(own.shape) * (rank > 0), rank)
        )
    return tuple(found)
