"""The fixed table of functions and operators. Each is one `Function` record."""

from betahat.formula.functions.arithmetic import ARITHMETIC
from betahat.formula.functions.conditions import CONDITIONS
from betahat.formula.functions.conversions import CONVERSIONS
from betahat.formula.functions.dates import DATES
from betahat.formula.functions.factors import FACTORS
from betahat.formula.functions.intervals import INTERVALS
from betahat.formula.functions.splines import SPLINES
from betahat.formula.functions.summaries import SUMMARIES
from betahat.formula.functions.transforms import TRANSFORMS

FUNCTIONS = {
    **ARITHMETIC,
    **CONDITIONS,
    **CONVERSIONS,
    **DATES,
    **FACTORS,
    **INTERVALS,
    **SPLINES,
    **SUMMARIES,
    **TRANSFORMS,
}
FACTOR_FUNCTIONS = tuple(
    name for name, function in FUNCTIONS.items() if function.as_labels and not function.crosses
)
