"""The errors of estimated random effects, which are correlated, in a form that can be saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError
from betahat.base.soundness import are_below, require
from betahat.design import Block
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.products import Products
from betahat.solvers.reml.structure import FactorRows, Structure
from betahat.solvers.reml.system import System


@dataclass(frozen=True, eq=False)
class JointErrors:
    """The equations of the random effects alone. They are sparse, and their inverse is not."""

    structure: Structure
    own: tuple[Floats, ...]  # as in `Products`
    later: tuple[tuple[Floats, Ints, Ints], ...]  # the same, as the arrays of compressed rows
    point: Floats
    unit: float  # see `Parameters`
    dispersion: float

    @classmethod
    def of(cls, system: System, dispersion: float) -> "JointErrors":
        """Keep what is needed of a fit's equations."""
        products, parameters = system.products, system.parameters
        later = tuple((own.data, own.indices, own.indptr) for own in products.later)
        point = system.point[: parameters.penalties.start]
        return cls(products.structure, products.own, later, point, parameters.unit, dispersion)

    def require_sound(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Check one read from a model file, given each term's numbers of effects and of levels."""
        structure, places, n_effects = self.structure, list(range(len(shapes))), self.structure.size
        factors, whitenings = structure.factors, structure.whitenings
        grouped = sorted(place for factor in factors for place in factor.groups)
        require(grouped == list(whitenings) == places, "its equations are of other terms")
        require(0 < structure.n_chained <= len(factors), "its equations are in no order")
        for factor in factors:
            sound = factor.width == sum(whitenings[place].width for place in factor.groups)
            for place in factor.groups:
                own = whitenings[place]
                sound &= shapes[place] == (own.width, factor.n_levels)
                sound &= own.scaling.shape == own.centre.shape * 2
            require(sound, "its equations are of other effects")
        sizes = [(k, k, n_levels) for _, n_levels, k in factors]
        sound = [own.shape for own in self.own] == sizes and len(self.later) == len(sizes) - 1
        require(sound and self.point.shape == (self._parameters.size,), "its equations are amiss")
        # SciPy would follow these indices unchecked.
        for (values, columns, starts), span in zip(self.later, structure.spans, strict=False):
            sound = starts.shape == (span.stop - span.start + 1,) and np.diff(starts).min() >= 0
            sound = sound and not starts[0] and values.shape == columns.shape == (starts[-1],)
            require(sound and are_below(columns, n_effects - span.stop), "its equations are amiss")

    def variances(self, block: Block) -> Floats:
        """Return the variance of what known levels add to each row, given the fixed effects."""
        z = [
            FactorRows(np.maximum(own.codes, 0), own.times((own.codes >= 0).astype(float)))
            for own in self.structure.columns(block)
        ]
        return self.dispersion * self._system.leverages(z, block, restricted=False)

    def spreads(self, block: Block) -> Floats:
        """Return (terms, rows): the variance of what a new level adds, and zero for a known one."""
        z, parameters, found = self.structure.columns(block), self._parameters, []
        for term, root in zip(parameters.terms, parameters.term_roots(self.point), strict=True):
            own = z[term.factor]
            values = own.times((own.codes < 0).astype(float))[term.effects]
            found.append(np.square(np.dot(root.T, values)).sum(axis=0))
        return np.asarray(self.dispersion * np.array(found))

    @property
    def _parameters(self) -> Parameters:
        terms, widths = self.structure.terms, self.structure.widths
        return Parameters(terms, widths, (), np.empty((0, 0)), self.unit)

    @cached_property
    def _system(self) -> System:
        from scipy.sparse import csr_array

        structure = self.structure
        later: tuple[Any, ...] = tuple(
            csr_array(arrays, (span.stop - span.start, structure.size - span.stop))
            for arrays, span in zip(self.later, structure.spans, strict=False)
        )
        fixed = tuple(np.empty((0, *own.shape[1:])) for own in self.own)
        products = Products(structure, np.empty((0, 0)), self.own, fixed, later)
        try:
            return System.of(products, self._parameters, self.point)
        except np.linalg.LinAlgError:  # loading leaves this, which is slow, until it is needed
            raise BetahatError(
                "The model's file is damaged: the equations of its random effects have no "
                "solution. Refit the model and save it."
            ) from None
