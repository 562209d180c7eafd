"""The fixed table of functions and operators. Each is one `Function` record."""

from betahat.formula.functions.arithmetic import ARITHMETIC
from betahat.formula.functions.conditions import CONDITIONS
from betahat.formula.functions.conversions import CONVERSIONS, DATES
from betahat.formula.functions.factors import FACTORS, INTERVALS
from betahat.formula.functions.smooths import SMOOTHS
from betahat.formula.functions.splines import SPLINES
from betahat.formula.functions.transforms import SUMMARIES, TRANSFORMS

FUNCTIONS = {
    **ARITHMETIC,
    **CONDITIONS,
    **CONVERSIONS,
    **DATES,
    **FACTORS,
    **INTERVALS,
    **SMOOTHS,
    **SPLINES,
    **SUMMARIES,
    **TRANSFORMS,
}
FACTOR_FUNCTIONS = tuple(
    name for name, function in FUNCTIONS.items() if function.as_labels and not function.crosses
)
