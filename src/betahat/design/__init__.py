"""Learn a formula's levels and transforms, freeze them, and encode batches as blocks."""

from betahat.design.block import Block
from betahat.design.census import Census
from betahat.design.encoding import Encoding
from betahat.design.learn.prepare import prepare
from betahat.design.predict import Scorer, Unseen
from betahat.design.replaying import replay, training_rows
from betahat.design.roles import Roles
from betahat.design.rows import Rows

__all__ = [
    "Block",
    "Census",
    "Encoding",
    "Roles",
    "Rows",
    "Scorer",
    "Unseen",
    "prepare",
    "replay",
    "training_rows",
]
