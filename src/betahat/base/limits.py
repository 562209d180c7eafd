"""The most of each thing that is accepted. Past a limit, the input is refused with an error.

Read one as `limits.NAME` when it is needed.
"""

# --- Formulas -------------------------------------------------------------------------------------

FORMULA_CHARACTERS = 100_000
FORMULA_BRACKETS = 100
# Operators nest too, as in `---x`. This keeps every walk of a tree within Python's stack.
FORMULA_HEIGHT = 200
FORMULA_TERMS = 10_000
# Products of overlapping terms can take far more work than their result has terms.
FORMULA_WORK = 8_000_000
FORMULA_LIST_VALUES = 10_000
POLYNOMIAL_DEGREE = 100
SPLINE_COLUMNS = 1_000
INTERACTION_LEVELS = 1_000_000

# --- Designs --------------------------------------------------------------------------------------

COEFFICIENTS = 10_000
# Columns beside the intercept, for models that form no p x p matrix.
PENALIZED_COLUMNS = 1_000_000
CLASSES = 1_000
ORDERED_LABELS = 10_000
LEVELS_BEFORE_POOLING = 1_000_000  # of a factor that lump= counts
GROUPS = 50_000_000  # of a fixed effect or a cluster column
CLUSTER_COLUMNS = 5  # each one doubles the work
FITS_BY_GROUP = 1_000_000
RATING_LINES = 2_000_000  # for one term of a rating table

# --- Values held in memory ------------------------------------------------------------------------

ABSORBED_EFFECT_VALUES = 500_000_000  # levels times columns
PENALIZED_HELD_VALUES = 2_000_000_000
ESTIMATOR_MATRIX_VALUES = 500_000_000  # of a dense matrix for scikit-learn: 4 GB
QDA_COVARIANCE_CELLS = 20_000_000
JACKKNIFE_PRODUCTS = 50_000_000  # clusters times coefficients squared

# --- Steps of a solver ----------------------------------------------------------------------------

ABSORB_STEPS = 100_000
ROBUST_STEPS = 2_000
QUANTILE_PASSES = 60
QUANTILE_PIVOTS_A_COLUMN = 1_000
ACTIVE_SET_ROUNDS = 20_000
DESCENT_STEPS = 10_000
DESCENT_RISES = 100

# --- Resampling and simulation --------------------------------------------------------------------

CANDIDATES = 1_000  # models to compare, or values of one option
BEST_SUBSETS_TERMS = 40  # that an exhaustive search decides on
BEST_SUBSETS_COLUMNS = 200  # of all its terms
BEST_SUBSETS_WORK = 2_000_000_000  # values in all the nodes that it visits
PENALTIES = 10_000
PENALTY_FOLDS = 1_000
RESAMPLED_FITS = 20_000  # folds times repeats
DEALT_ROWS = 200_000_000  # that counts may stand for, when they are dealt to folds
REPLICATES = 100_000
BOOTSTRAP_ESTIMATES = 100_000_000  # replicates times coefficients
SIMULATED_VALUES = 1_000_000_000
# Past any of these, a fit does not keep the sums that the wild cluster bootstrap needs.
WILD_CLUSTERS = 1_000
WILD_COLUMNS = 400
WILD_VALUES = 5_000_000
WILD_EFFECT_PAIRS = 100_000_000  # levels nested in the clusters, times those that cross them

# --- Effects and metrics --------------------------------------------------------------------------

EFFECT_GROUPS = 1_000
EFFECTS = 2_000_000  # marginal effects, over all groups and classes
EFFECTS_IN_VCOV = 20_000
GRADIENT_VALUES = 200_000_000  # stored for the standard errors of effects or observed means
GRID_POINTS = 5_000_000
MEANS = 10_000
MEANS_WITH_FIXED_EFFECTS = 2_000
MEANS_TIMES_EFFECTS = 50_000_000
PAIRS = 100_000
REGION_POINTS = 1_000_000  # on the outline of a confidence region
TABLE_COLUMNS = 100  # of fits side by side
METRIC_BINS = 10_000  # of a calibration table or a ROC curve

# --- Files ----------------------------------------------------------------------------------------

CSV_COLUMNS = 1 << 20
CSV_HEADER_BYTES = 15 << 20
CSV_RECORD_BYTES = 32 << 20
# This many cells, filled or not, always load in a few seconds.
WORKBOOK_AREA = 5_000_000
# The most allowed for each filled cell, in a larger sheet.
WORKBOOK_AREA_PER_CELL = 50
HEAD_TYPED_ROWS = 100_000  # of a text file, after which `head` seeks no more evidence of types
DESCRIBED_LEVELS = 1_000  # of a column, that `betahat describe` counts
STAT_FILE_LEVELS = 100_000
# No array is packed more tightly than this, so a small file cannot ask for a lot of memory.
MODEL_FILE_COMPRESSION = 50

# --- Random effects and smooths -------------------------------------------------------------------

RANDOM_LEVELS = 50_000_000
EFFECTS_A_LEVEL = 30  # whose covariance has 465 parameters
CROSSED_RANDOM_EFFECTS = 10_000  # outside the largest factor and those that it is nested in
RESTARTED_EFFECTS = 1_000  # up to which the search tries more starts, however many rows there are
BOUNDARY_START_LEVELS = 100  # up to which their correlations are exactly one, and not just near it
RANDOM_TIMES_FIXED_EFFECTS = 1_000_000_000

# --- Evaluation -----------------------------------------------------------------------------------

YARDSTICK_PASSES = 50  # to fit an intercept beside an offset

# --- Quantile regression --------------------------------------------------------------------------

QUANTILES = 100  # in one fit
QUANTILE_TAIL = 1e-6  # the least distance of tau from 0 and from 1

# --- SQL ------------------------------------------------------------------------------------------

SQL_COEFFICIENTS = 20_000  # with the effects of groups; a database tries a CASE's branches in turn
SQL_STEPS = 1_500  # values worked out for each row; PostgreSQL selects up to 1,664 columns
