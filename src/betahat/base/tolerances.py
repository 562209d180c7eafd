"""Tolerances that affect the digits of an answer: when to stop, and what is only rounding.

Read one as `tolerances.NAME` when it is needed. A statistical rule of thumb is no tolerance, and
stays with the check that uses it.
"""

# --- Rounding in the data -------------------------------------------------------------------------

# Relative rounding in the data: float64 that has been written with 15 digits, and float32.
TEXT_ROUNDING = 1e-14
SINGLE_ROUNDING = 1.2e-7
# Relative rounding in a linear combination of columns.
COMBINATION_ROUNDING = 1e-15
# A spread this small, relative to the values, is rounding.
CONSTANT_SPREAD = 1e-15
# How far a value may move by being written as text and read again: in float64, and in float32.
REREAD_ROUNDING = 1e-12
REREAD_SINGLE_ROUNDING = 2e-7
# Probabilities that were rounded for export still sum to 1 within this, for each class.
EXPORTED_PROBABILITY = 0.005

# --- Smooths --------------------------------------------------------------------------------------

# Knots are exact quantiles of up to this many distinct values, and past that of a sample of them.
KNOT_VALUES = 1 << 20
# Knots closer than this share of the range leave a spline no digits.
KNOT_GAP = 1e-12

# --- Ties -----------------------------------------------------------------------------------------

# Criteria closer than this are tied, so that rounding never decides a step.
TIED_CRITERIA = 1e-7
# Probabilities this close are tied, so that rounding and the order of rows never choose a class.
TIED_PROBABILITIES = 1e-12
# A term within this share of its typical value is no reason for a score.
TIED_EFFECTS = 1e-13
# Two peaks of a likelihood whose losses differ by less than this share are equally good.
TIED_PEAKS = 1e-6

# --- The profile of the training rows -------------------------------------------------------------

# It is made from up to this many rows; of many columns, from fewer, so as to hold no more values.
PROFILE_ROWS, PROFILE_FEWEST_ROWS, PROFILE_VALUES = 10_000, 200, 250_000

# --- Conditioning and aliasing --------------------------------------------------------------------

# Data with no more values than this can afford to be exact.
SMALL_DATA_VALUES = 100_000
# The amplification of rounding that is accepted before a better basis is sought.
AMPLIFICATION = 1e5
AMPLIFICATION_WHEN_SMALL = 1e3
# Squaring leaves a pivot no digits once rounding is amplified this much.
UNRESOLVED_AMPLIFICATION = 1e12
# Past this amplification of rounding in the Hessian, standard errors have under nine digits.
HESSIAN_AMPLIFICATION = 1e7
# A centre this many times the size of a value would cost that value too many digits.
CENTRE_SWAMPING = 1e6
# A centre this many spreads from the typical value does nearly as well as one on it.
CENTRE_NEAR = 16
CENTRE_FINEST_STEP = 2.0**-16  # of a spread
# A column lies in a span if less than this share of its sum of squares is left over.
SPAN_LEFT_OVER = 1e-12
# This share of the diagonal makes singular equations factorable. Later steps undo its effect.
SINGULAR_RIDGE = 1e-10

# --- Least squares --------------------------------------------------------------------------------

# Large data is refined only where QR alone would leave fewer than about eleven digits.
REFINED_GROWTH = 1e5
# Each step gains at least six digits, so after one this small the next would be invisible.
REFINEMENT_STEP = 1e-9
MOST_REFINEMENTS = 5
MOST_BASIS_ROUNDS = 40

# --- Maximum likelihood ---------------------------------------------------------------------------

# How far the last step may move a linear predictor. The estimates take that step, but their
# standard errors come from the Hessian before it.
NEWTON_STEP = 1e-8
# A fit to more rows than this stops a pass sooner, which saves a fifth of its time.
LARGE_FIT_ROWS = 500_000
# Its last step, if by the true Hessian, may be this long. That leaves only rounding in the
# estimates, and six digits in their standard errors.
NEWTON_STEP_WHEN_LARGE = 2e-6
# If that step's decrement is under this share of Pearson's statistic, the statistic is not computed
# again. It then has seven digits or more.
PEARSON_DECREMENT = 1e-14
# The least share of a step that the next one is assumed to be.
NEWTON_FASTEST_RATE = 0.01
NEWTON_MOST_FALL = 100  # that a step may promise, as a multiple of the whole objective
LOSS_ROUNDING = 1e-11  # as a share of a loss
# A decrement at which, with no separation, the maximum has been reached.
FLAT_DECREMENT = 1e-11
MOST_HALVINGS = 50  # of one step
# The further steps allowed where the Hessian is not renewed.
MOST_GRADIENT_STEPS = 500
# A mean is on its boundary within this share of the distance from there to the typical mean.
ON_BOUNDARY = 1e-6
# A dispersion, as a share of the null model's, that is only rounding.
EXACT_FIT_DISPERSION = 1e-20
# Gradient descent stops when its loss is within this share of the minimum.
DESCENT_LOSS = 1e-12
THETA_STEP = 1e-8  # a change in the negative binomial's log θ
# Where mean²/θ is less than this share of the variance, rounding hides the likelihood's slope.
THETA_LEAST_EXCESS = 1e-7
THETA_MOST_ROUNDS = 200
THETA_MOST_STEPS = 100
# A step of an effect in a conditional logit, as a share of its size or of one.
CONDITIONAL_EFFECT_STEP = 1e-12
CONDITIONAL_MOST_STEPS = 200

# --- Separation -----------------------------------------------------------------------------------

# The least that is allowed for rounding in a margin.
SEPARATION_MARGIN = 1e-9
SEPARATION_SAME_DIRECTION = 1e-7  # between vectors of length one
SEPARATION_MOST_ROUNDS = 60
# A decrement at which a fold or submodel that is still moving may be separated.
SEPARATION_STALL = 1e-3
# Finite coefficients stand in for infinite ones within this loss for each row.
SEPARATED_LIMIT_LOSS = 1e-9

# --- Robust fits ----------------------------------------------------------------------------------

# How far the last step may move the fitted values, in scales.
ROBUST_STEP = 1e-10
ROBUST_STEP_WHEN_SMALL = 1e-13
ROBUST_PATH_STEPS = 3e-3, 1e-4  # at which large data leaves the path, and the smallest data does
# In an exact fit, a row this many times the rounding of a typical one is still on the surface.
ROBUST_ON_SURFACE = 1_000

# --- Quantile regression --------------------------------------------------------------------------

# As shares of a response's size: the jitter that breaks ties, and a residual that counts as zero.
QUANTILE_JITTER = 1e-12
QUANTILE_ON_FIT = 1e-9
# A slope of the loss under this share of a row's own is flat, so that the solution is not unique.
QUANTILE_FLAT = 1e-9
# A plane that turns towards a row at under this rate never meets it.
QUANTILE_PARALLEL = 1e-11
# The relative rounding in the loss's gradient.
QUANTILE_SUM_ROUNDING = 1e-14

# --- Fixed effects --------------------------------------------------------------------------------

# The residual that is left, as a share of a column's length.
ABSORB_RESIDUAL = 1e-11
# Below this, a residual that starts to grow again has met the rounding of the sums.
ABSORB_NEAR_ROUNDING = 1e-8
# A column is absorbed if the effects leave less than this share of its length.
ABSORBED_COLUMN = 1e-8
# The amplification of errors up to which subtraction stands in for a second pass.
ABSORB_AMPLIFICATION = 1e3
# A share of a column's length that counts as none, when instruments explain it or leave it.
INSTRUMENT_ROUNDING = 1e-9
# So that a level whose rows are all fitted perfectly can be solved for.
ABSORB_LEAST_WEIGHT = 1e-150
# On the scale of the link, where separated rows have moved by several units.
ABSORB_SEPARATION_TIED = 1e-5
# The rounding of a regression on the effects, as a share of the column's length.
ABSORB_SEPARATION_ROUNDING = 1e-9
# The cosine of a contrast with a direction that no other row resists.
ABSORB_SEPARATION_DETERMINED = 1e-6
ABSORB_SEPARATION_MOST_ROUNDS = 30

# --- Penalised fits -------------------------------------------------------------------------------

# The step or violation that may be left, as a share of the root of the null deviance.
PATH_STEP = 1e-10
# A descent stops when its steps are this short and have stopped shrinking.
PATH_STALLED = 1e-9
# One that stops without converging is accepted if its last step is this short.
PATH_ROUNDING = 1e-7
# A fold is fitted only for its error, so its last step may be this long for each row of the data,
# and again for each hundred coefficients, within the range below.
PATH_FOLD_STEP_A_ROW = 3e-12
PATH_FOLD_STEP_RANGE = (3e-9, 1e-6)
# An error this small beside the first is that of a perfect fit.
PATH_EXACT_FIT = 1e-10
# This share of the diagonal is added to each system, so that duplicate columns have a solution. It
# shortens a step, and does not move the minimum.
ACTIVE_SET_DAMPING = 1e-12
ACTIVE_SET_FLAT = 1e-200  # a smaller curvature counts as none, since its damping could underflow
# A slope is zero if it is this small beside the terms that were added to make it.
ACTIVE_SET_ZERO_SLOPE = 1e-13
# A lasso takes two columns as equal if they differ by less than this share.
DUPLICATE_COLUMNS = 1e-11
# A zero whose slope is within this share of its penalty may be nonzero in another minimum.
TIED_SLOPE = 1e-3
TIED_ROUNDING = 1e-11  # as a share of a cross-product, or of the largest coefficient
TIED_MIDDLE = 1e-6  # of the gap between two effects, within which a mean is midway
# A column that adds this many times as much to a kernel as the rest would round their sum away.
KERNEL_SWAMPING = 1e4
# A variance this small beside the mean square is rounding.
CONSTANT_VARIANCE = 1e-13

# --- Discriminants --------------------------------------------------------------------------------

# If subtracting the class means leaves under this share of a sum of squares, digits were lost.
CLASS_MEANS_LEAST_LEFT = 1e-3
# A class mean within this many standard deviations of zero costs its squares a digit at most.
CLASS_MEANS_NEAR = 3.0
# If collinearity amplifies rounding more than this, the moments are taken again in a better basis.
CLASS_MOMENTS_AMPLIFICATION = 1e6
# A residual this small relative to the values may be only rounding: in float64, and in float32.
CLASS_RESIDUAL = 1e-13
CLASS_RESIDUAL_SINGLE = 1e-6
# A variance of zero within a class is raised to this share of one from other classes.
CLASS_VARIANCE_FLOOR = 1e-9
# A discriminant that spreads the means less than this share of the first is rounding.
LDA_LEAST_SPREAD = 1e-12
# Linear scores lose digits if a class mean is this many standard deviations from the overall mean.
LDA_FAR_MEAN = 1e3
# (x − mean)² / variance is expanded in powers of x only while mean² / variance is under this.
NAIVE_BAYES_CANCELLATION = 1e3

# --- Resampling and selection ---------------------------------------------------------------------

# A step's effect on the linear predictor, in units of the noise.
FOLD_STEP = 1e-10
# A fold that inflates a variance more than this holds nearly all that is known of some term.
FOLD_INFLATION = 100
# A row with more leverage is left out by refitting, as 1 / (1 - leverage) loses its digits.
LEAVE_ONE_OUT_LEVERAGE = 1 - 1e-4
SUBMODEL_STEP = 1e-6  # in standard errors
# Past this amplification of rounding, only a refit can tell which columns are aliased.
SUBMODEL_AMPLIFICATION = 1e6
# A deviance this small beside the null model's leaves too few digits.
SUBMODEL_EXACT_FIT = 1e-9
# In a rank-deficient design, a column whose residual is under this share of its norm is aliased.
SUBSET_ALIASED = 1e-7
# Residuals below this share of the response are rounding, and favour no model over another.
SUBSET_EXACT_FIT = 1e-11
# Best subsets are tied if they differ by less than this share of the largest model's RSS.
SUBSET_TIED = 1e-10
TIED_ERRORS = 1e-10  # values of k whose cross-validated errors differ by this share are tied
# A bound must miss the best criterion by more than rounding could.
CRITERION_BOUND_SLACK = 1e-3
# A descent that runs off along a separating direction is this close to its limit in loss.
PROFILE_SEPARATED_LOSS = 1e-9
PROFILE_MOST_WIDENINGS = 60
PROFILE_MOST_STEPS = 60

# --- Inference ------------------------------------------------------------------------------------

# The step of a numerical derivative, as a share of the predictor's size.
DERIVATIVE_STEP = 1e-6
# The rounding that a comparison may keep, as a share of the means or numerical slopes compared.
MEAN_ROUNDING, SLOPE_ROUNDING = 1e-12, 1e-8
EFFECT_ROUNDING = 1e-14  # as a share of the average prediction that an effect is a change in
# A separated row's gradient is below this; links clip it above zero.
SEPARATED_GRADIENT = 1e-90
# The fit must pass through a row with more leverage.
FULL_LEVERAGE = 1 - 1e-10
# A cluster's share of the information that leaves only rounding.
WHOLE_CLUSTER_SHARE = 1 - 1e-9
JACKKNIFE_NOTHING_LEFT = 1e-9  # as a share of the information in some direction
CLUSTERED_VARIANCE_ROUNDING = 1e-14  # as a share of the classical variance
# Without clusters, a variance has rounding from three sources. Products give a share of the terms
# that cancel. So does each row of the meat, up to about a block's, as equal squares all round one
# way. Residuals that are themselves only rounding give a share of the classical variance.
SANDWICH_ROUNDING = 1e-14
MEAT_ROUNDING_A_ROW, MEAT_ROUNDING_MOST = 3e-17, 3e-12
SCORE_ROUNDING = 1e-18
SANDWICH_DOUBT = 1e-8  # a meat that is further from singular is not searched for such variances

# --- Fits by group --------------------------------------------------------------------------------

# A group is fitted alone past these margins, each far wider than where a single fit takes care.
STACKED_INFLATION = 1e5  # of a coefficient's variance by the other columns
STACKED_SPREAD, STACKED_SINGLE_SPREAD = 1e-10, 1e-4  # of a column, as a share of its centre
STACKED_ROUNDING = TEXT_ROUNDING / 2  # what is left of an aliased column, as a share of its parts
STACKED_DEVIANCE = 1e-12  # as a share of the null model's
STACKED_SANDWICH = 1e-6  # the least robust variance, as a share of the classical one
STACKED_VARIANCE = 1e250  # or its inverse

# --- Random effects and smooths -------------------------------------------------------------------

# The search ends when a step would lower -2 log likelihood by less than this.
REML_DECREASE, REML_DECREASE_WHEN_SMALL = 1e-14, 1e-18
ML_COMPARISON_DECREASE = 2e-6  # the same, where only the criterion is kept, less that last gain
SAME_BASIN = 1.5  # the ratio of variances within which a restart is taken to be back at the minimum
SAME_PENALTY = 0.01  # the same for a log penalty, as a share of it
ALIKE_LEVELS = 0.7  # the spread of large levels, over that expected, under which it is doubted
ML_NEAR_REML = 1.02  # the ratio within which the two criteria are taken to have the same shape
REML_SETTLED = 1e-10  # under which it also ends once the roots have as many digits as that implies
REML_STALL = 1e-6  # a decrease under which rounding may stop the search
REML_ROUGH = 1e-3  # and one that is accepted when no step can be found
MOST_REML_STEPS, MOST_REML_HALVINGS = 400, 12
MOST_IMPOSSIBLE_POINTS = 20  # in one search, where the criterion cannot be computed
REML_SECANTS = 6  # the latest steps along which the Hessian is corrected
REML_SECANT_STEPS = 50  # after each run of which it is taken from differences
REML_DIFFERENCE = 3e-4  # their step, in standard errors
LONGEST_STRETCH = 50.0  # of that step, where large weights magnify the gradient's rounding
REML_FORWARD_DIFFERENCE = 1e-7  # the same for one-sided ones, or as a share of the coordinate
FORWARD_AMPLIFICATION = 20.0  # of the response's squares over the residuals', up to which they do
REML_LEAST_SCALE = 1e-12  # of a coordinate, as a share of the largest
REML_LEAST_CURVATURE = 1e-9  # once the Hessian has a unit diagonal
REML_FLAT = 1e-6  # the same, for a direction that the data do not determine
REML_LEAST_SQUARES = 1e-11  # the share of the response's squares under which too few digits remain
REML_LEAST_WITHIN = 1e-26  # the same, where it has been centred within levels
LEVEL_RANK = 1e-12  # the share of a level's largest eigenvalue under which another is zero
SCORING_SHRINKAGE = 0.01  # the least share of a variance that a step of Fisher scoring leaves
LOG_PENALTY_RANGE = 25.0  # below a penalty that weighs as much as the data
LOG_PENALTY_PAST_STIFF = 20.0  # and above one that all but straightens a smooth
LOG_PENALTY_STEP = 5.0
FLAT_PENALTY = 1e-11  # a slope and curvature in a log penalty that are only rounding
PENALTY_TAIL = 1e-4  # a slope in a log penalty so gentle that the longest step is tried
RANK_PENALTY = 0.01  # a penalty's weight beside the data, when judging which columns add nothing
LEAST_RANDOM_SPREAD = 1e-40  # stands for zero where a gradient is divided by it
WHITENING_RIDGE = 1e-10
# Profiles of variances: the decrease that ends each search, and the signed root's last miss.
PROFILE_DECREASE, PROFILE_MISS = 1e-7, 5e-3
PROFILE_LOG_RANGE = 6.0  # past which a standard deviation or a correlation is at its bound
MOST_VARIANCE_PROFILE_STEPS = 40

# Laplace's approximation.
MODE_STEP = 1e-5  # in η. The step is still taken, and leaves an error of about its square.
OTHER_MINIMUM = 0.1  # a decrease that the working model must promise, for a second search
OTHER_MINIMUM_P_VALUE = 1e-3  # of Hausman's test, under which large variances are tried too
OTHER_MINIMUM_INFLATION = 0.25  # the common growth of the coefficients that the test ignores
OTHER_MINIMUM_ERROR = 1.0  # and a standard error, as an effect on η, over which they are
LEAST_DISPERSION = 1e-13  # for a row's loss of one, below which the deviance is mostly rounding
STIRLING_SHAPE = 1e3  # of a gamma, past which two terms of the series are exact to rounding
# For smooths alone, past LARGE_FIT_ROWS. The last step of each search is still taken.
MODE_STEP_WHEN_LARGE, LAPLACE_DECREASE_WHEN_LARGE = 3e-3, 3e-3
# The share by which it may move a coefficient's variance, leaving an error 100 times smaller.
UNCHECKED_VARIANCE_CHANGE = 0.01
ROUGH_MODE_STEP = 0.1  # for the mode from which the search starts
ROUGH_RANDOM_STEP = 1.0  # the same, for a random effect
ROUGH_MODE_STALL = 1e-7  # a decrement at which steps that do not shrink suggest separation
WORKING_DECREASE = 1e-3  # as REML_DECREASE, for the variances from which the search starts
ROW_DIFFERENCE = 1e-5  # the step in η that gives the slope of a row's information
NUISANCE_DIFFERENCE = 1e-4  # likewise for its curvature, and in the log of a dispersion or θ
LEAST_OVERDISPERSION = 1e-5  # the mean count over θ, below which a fit is Poisson's
TWEEDIE_SADDLEPOINT = 1e-4  # a squared relative error at which that is exact to rounding
SEPARATED_DEVIANCE = 0.02  # as a share of the null model's, where all outcomes are predicted
SUSPECT_ERROR = 30.0  # a standard error, as an effect on η, that prompts a search for separation
UNBOUNDED_ERROR = 1e4  # and one at which a smooth's penalty has as good as vanished
SEPARATING_SHARE = 1e-6  # of a separating direction, for a term to be named

# --- Evaluation -----------------------------------------------------------------------------------

YARDSTICK = 1e-13  # the share of the null deviance that one more step on its intercept would gain
BALANCE_CELLS = 1 << 18  # the distinct predicted rates that a Gini and deciles tell apart
TIED_RATES_ULPS = 128  # rates this near differ only by the rounding of their exposures
