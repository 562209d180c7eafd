"""Learn a formula's levels and transforms, freeze them, and encode batches as blocks."""

from betahat.design.block import Block
from betahat.design.census import Cluster, Roles
from betahat.design.frozen import Design
from betahat.design.learning import prepare
from betahat.design.replaying import replay, training_rows
from betahat.design.rows import Rows
from betahat.design.scoring import Scorer, Unseen

__all__ = [
    "Block",
    "Cluster",
    "Design",
    "Roles",
    "Rows",
    "Scorer",
    "Unseen",
    "prepare",
    "replay",
    "training_rows",
]
