"""Sizes that affect only speed or memory.

A size may choose the route to an answer, never the answer: the invariance tests shrink them all and
expect the same results. Read one as `tuning.NAME` when it is needed, not as a default argument, so
that a change here reaches every use.
"""

# --- Passes over the rows -------------------------------------------------------------------------

# One column of this many rows stays in cache between two looks at it.
BATCH_ROWS = 65_536
# The most rows in a batch of a pass that looks at each value once.
GLANCE_ROWS = 4 * BATCH_ROWS
# The values in a batch of a pass that copies them.
COPIED_BATCH_VALUES = 2_000_000
COPIED_BATCH_ROWS = 1_024  # at least
# What a sparse matrix is taken to hold in a row.
SPARSE_VALUES_A_ROW = 32
# Runs of rows in memory are cut into about this many tasks, whatever the number of cores, so that
# sums are rounded alike on every machine.
TASKS_A_PASS = 32
BATCHES_A_TASK = 8  # at most
# A file's parts are large, so few are read at once however many cores there are.
PARTS_IN_FLIGHT = 6
# Freed arrays up to this size stay in the heap, for the next block to use.
KEPT_HEAP_BYTES = 24 << 20

# --- Blocks of the design -------------------------------------------------------------------------

# A block's stored columns hold about this many numbers. Fewer would sit better in cache, but
# threads would then spend their time handing each other the interpreter lock.
BLOCK_VALUES = 1_300_000
# Longer blocks would leave the cache no room for the copy that some passes make.
BLOCK_ROWS = 87_000
NARROW_BLOCK_ROWS = 131_072
NARROW_VALUES_A_ROW = 8
# A wide design's blocks grow up to this many values, to keep the rows that BLAS needs to be fast.
WIDE_BLOCK_VALUES = 25_000_000
WIDE_BLOCK_ROWS = 2_048
# The values that a pass may add to a block as it works.
WORKING_BLOCK_VALUES = 2_000_000
WORKING_BLOCK_ROWS = 256  # at least
# Rows in memory that fill no more blocks than this are encoded once.
KEPT_BLOCKS = 2
# Rows that many passes will read are first copied into memory, up to this many values.
CACHED_BLOCK_VALUES = 8_000_000
FETCHED_VALUES = 2_000_000  # the same from a cluster, whose driver may accept only small results
# Below this width, BLAS's threads gain less than they take by spinning while they wait for work.
# The levels of a factor that is solved for apart do not count.
BLAS_THREADED_WIDTH = 1_500
# For so few values BLAS starts no threads anyway.
BLAS_UNTHREADED_VALUES = 5_000
# Columns that start on a cache line are quicker to write and to multiply.
CACHE_LINE_VALUES = 8
ALIGNED_BLOCK_ROWS = 4_096  # at least
# A row-major matrix is turned into columns this many values at a time, which stay in cache.
TRANSPOSED_VALUES = 25_000
# A term with factors is written out as indicators up to this many columns, and coded past it.
WRITTEN_INDICATORS = 4
# Past this many cells, a table of one factor against another is mostly empty.
DENSE_CROSSTAB_CELLS = 1 << 18
# Below this many values, a sparse product costs more to set up than it saves.
SPARSE_PRODUCT_VALUES = 50_000
# Past this many coded columns, most pages of their cross-products are never written.
UNWRITTEN_GRAM_LEVELS = 3_000
# The fewest rows to predict that are worth a thread of their own.
SHARED_PREDICTION_ROWS = 512

# --- Learning the design --------------------------------------------------------------------------

# With fewer rows, a second pass costs less than guessing the design during the first.
HEAD_START_ROWS = 250_000
# Short columns are stacked, and summarised this many values at a time.
CENSUS_STACKED_VALUES = 50_000
CENSUS_MATRIX_VALUES = 400_000  # at a time, of a row-major matrix
# The most labels of a column whose hashes are cached.
CHECKSUM_CACHED_LABELS = 10_000
# Past this many levels, looking them up in a cache saves little of a fit's time.
CACHED_LEVELS = 1_000
# Columns are centred near the median of a sample, which is shorter if they are many.
CENTRE_SAMPLE_ROWS = 255
CENTRE_FEWEST_ROWS = 63
CENTRE_SAMPLE_VALUES = 20_000
# How many values are sampled to bracket medians: of one column at most, and of all together.
IMPUTATION_SAMPLE = 16_384
IMPUTATION_ALL_SAMPLES = 500_000
IMPUTATION_LEAST_SAMPLE = 1_024
# Up to this many knots, comparing with each beats a binary search.
SCANNED_KNOTS = 64
# Whole numbers in a range this wide are told apart by counting, not by sorting.
COUNTED_RANGE = 1 << 16

# --- Groups ---------------------------------------------------------------------------------------

# Whole numbers are looked up in a table if it needs at most this many entries for each of them, or
# this many in all.
GROUP_TABLE_ENTRIES_A_VALUE = 4
GROUP_TABLE_ENTRIES = 1 << 21
SHORT_GROUP_TABLE_ENTRIES = 10_000  # in all, for up to a thousand numbers
# Labels, and pairs of groups, that are buffered before they are merged.
PENDING_GROUP_LABELS = 1 << 21
PENDING_GROUP_PAIRS = 1 << 22
# Rows are buffered, and added to the totals once there is one for this many groups.
GROUPS_A_PENDING_ROW = 4

# --- Quantiles and ranks --------------------------------------------------------------------------

# The first pass sees every row, so its tallies are kept cheap to merge.
QUANTILE_FIRST_CELLS = 1 << 12
QUANTILE_LATER_CELLS = 1 << 16
# A median is bracketed this many standard errors to each side of a sample's.
MEDIAN_BRACKET_ERRORS = 4
# The values inside a bracket that are kept, for each one sampled.
MEDIAN_KEPT_PER_SAMPLED = 16
# Scores are ranked in pieces, and by several threads if they are many.
RANKING_PIECE_ROWS = 1 << 17
RANKING_THREADED_ROWS = 1 << 18
# Sorted keys are searched for this many at a time, each run only among the scores in its range.
RANKING_WINDOW = 8192

# --- Linear algebra -------------------------------------------------------------------------------

# The columns that are factored at a time.
CHOLESKY_PANEL = 64
# The fewest levels of a factor that are worth solving for apart.
ELIMINATED_LEVELS = 200
# Rows are weighted this many values at a time, which stay in cache.
WEIGHTED_PRODUCT_VALUES = 250_000
WEIGHTED_PRODUCT_ROWS = 2_048  # at least
# Where BLAS has kernels for small matrices, cross-products are summed over tiles of this many rows,
# a panel of columns at a time. With few tiles, NumPy would keep the interpreter lock.
PRODUCT_TILE_ROWS = 512
PRODUCT_PANEL = 8
PRODUCT_FEWEST_TILES = 4
PRODUCT_TILED_COLUMNS = 100  # at most
# LAPACK's block size for the reflections that restore a triangle.
REFLECTION_PANEL = 16

# --- Likelihoods ----------------------------------------------------------------------------------

# This many probabilities are multiplied before one logarithm is taken.
LOGS_AT_ONCE = 16
# With more classes than this and few columns, one wide product beats one for each pair of classes.
SOFTMAX_PAIRED_CLASSES = 6
SOFTMAX_WIDE_PRODUCT_COLUMNS = 64
# Past this many products, a Hessian costs several gradients.
DEAR_HESSIAN_PRODUCTS = 10_000_000
# The steps from which a stale Hessian is corrected.
QUASI_NEWTON_MEMORY = 30
# A large fit starts from the fit to a sample. A larger sample starts nearer and gives a better
# Hessian, which spares a pass over many rows.
START_FEWEST_ROWS = 30_000
START_MOST_ROWS = 70_000
START_MOST_ROWS_A_COLUMN = 1_300
START_SHARE = 0.07
START_ROWS_A_COLUMN = 200  # at least
START_MOST_COLUMNS = 300
# The sample holds at most this many values, plus this share of the data's.
START_HELD_VALUES = 1_500_000
START_HELD_SHARE = 0.11

# --- Robust fits ----------------------------------------------------------------------------------

# A large fit starts from the fit to a sample of this many rows.
ROBUST_START_ROWS = 16_000
ROBUST_START_ROWS_A_COLUMN = 100  # at least, or no sample is taken
# The residuals near their median that a pass keeps.
ROBUST_BRACKET_CELLS = 1 << 15
# The steps from which the next is extrapolated.
ROBUST_REMEMBERED_STEPS = 6

# --- Quantile regression --------------------------------------------------------------------------

# A pass keeps this many rows on each side of a plane, and a thinning sample of the rest.
QUANTILE_NEAR_ROWS = 1_250
QUANTILE_NEAR_ROWS_A_COLUMN = 50  # at least
QUANTILE_START_MULTIPLE = 16  # of those, the size of the sample that gives the start
# A step of the simplex method first sorts only this many of the rows in its way.
QUANTILE_SORTED_ROWS = 128
QUANTILE_SPARSE_COLUMNS = 30  # from which it skips the zeros of factors
QUANTILE_GUIDED_COLUMNS = 60  # from which an interior point method finds its start
QUANTILE_GUIDE_STEPS = 50  # at most

# --- Fixed effects --------------------------------------------------------------------------------

# Dropping singletons and levels of one outcome can leave others. After this many passes, the rest
# are traced in memory, through as many of the smallest levels as have the rows that follow.
SINGLETON_PASSES = 3
TRACED_ROWS, TRACED_ROWS_A_LEVEL = 200_000, 4
# Conjugate gradients get this many steps, and those that a factorisation would cost, before the
# equations are factored.
ABSORB_FIRST_STEPS = 3
ABSORB_COST_OF_PRODUCT = 60  # of two sparse entries, in multiplications of a step
# The most products for which the equations are formed, and entries for which they are factored.
ABSORB_FORMED_PRODUCTS = 200_000_000
ABSORB_FACTOR_ENTRIES = 100_000_000
# A table is multiplied in slices, so as not to copy a huge one.
ABSORB_CELLS_AT_ONCE = 4_000_000
# A table is held whole if it has at most this many cells for each row of the data.
ABSORB_DENSE_CELLS_A_ROW = 2

# --- Penalised fits -------------------------------------------------------------------------------

# Past this many values, rows are streamed and not held, if the Hessian allows.
PENALIZED_GLADLY_HELD_VALUES = 20_000_000
# Tall data is streamed by choice up to the first number of coefficients, and by need up to the
# second.
PENALIZED_GLADLY_STREAMED = 1_000
PENALIZED_MOST_STREAMED = 3_000
PENALIZED_STREAMED_PRODUCTS = 100_000_000  # in the cross-products of all folds
# A ridge with more columns than rows is solved by its kernel up to this many rows.
KERNEL_ROWS = 3_000
KERNEL_COEFFICIENTS = 200  # with fewer, all the folds are solved sooner together than by kernels
# Conjugate gradients find a ridge for the cost of about this many products for each stored value.
# A kernel or a Hessian that would take more is not formed.
RIDGE_PRODUCTS_A_VALUE = 1_500
# Least squares with up to this many coefficients uses cross-products, however few the rows.
PENALIZED_ALWAYS_STREAMED = 300
# Past this many coefficients, problems are better solved one at a time.
STACKED_COEFFICIENTS = 40
# The values in the Hessians of one batch of problems: solved one at a time, and stacked.
PATH_HESSIAN_VALUES = 15_000_000
PATH_STACKED_VALUES = 4_000_000
PATH_LOOK_AHEAD = 25  # penalties
# Every so many penalties one is solved first, for the others to start from.
PATH_ANCHOR_SPACING = 9
# The coefficients along a path that are kept, to spare fitting them again.
PATH_KEPT_VALUES = 4_000_000
# A round lets at least this many zeros into the active set, and into the working set.
FEWEST_ADMITTED = 12
FEWEST_JOINING = 100
# A working set's cross-products are tabulated up to this many columns, and values of sparse ones.
TABULATED_COLUMNS = 3_000
TABULATED_SPARSE_VALUES = 2_000_000
# The most dense columns whose cross-products precondition conjugate gradients.
PRECONDITIONED_COLUMNS = 500
# An eigen-decomposition costs a dozen factorisations, and then serves every multiple of a ridge.
RIDGE_REFACTORINGS = 5
# Columns in memory are copied, and shared among threads, this many values at a time.
HELD_VALUES_AT_ONCE = 1 << 18
HELD_VALUES_A_TASK = 1 << 21
# This many rows are turned into columns in cache.
TRANSPOSED_ROWS = 256
# Blocks are cut into runs for which a number for each row and problem stays in cache.
STREAMED_RUN_VALUES = 100_000
STREAMED_RUN_ROWS = 256  # at least

# --- Discriminants --------------------------------------------------------------------------------

# Up to this many classes, a product with their indicators is the quickest way to sum by class.
INDICATOR_SUM_CLASSES = 16
# The rows of each class that show whether a column lies far from zero for its spread.
CLASS_PROBE_ROWS = 16
CLASS_GATHERED_VALUES = 400_000  # of several classes at a time
# Rows are sphered about this many coordinates at a time, over all classes. That bounds the memory,
# and early coordinates need only the early columns.
QDA_COORDINATES = 48

# --- Nearest neighbours ---------------------------------------------------------------------------

# Past this many columns, brute force beats a tree.
KNN_TREE_COLUMNS = 8
# Queries in a block. A tree gains when many share its leaves; brute force needs few.
KNN_TREE_QUERIES = 50_000
KNN_SCAN_QUERIES = 1_024
# Brute force compares this many queries with this many points at a time.
KNN_TILE_QUERIES = 512
KNN_TILE_POINTS = 2048
# Pairs of a query and a point at a time, unless one query needs more.
KNN_PAIRS = 1 << 17
# Differences between their coordinates at a time.
KNN_DIFFERENCES = 1 << 17
# A factor with more levels is compared by code.
KNN_INDICATORS = 64
# Past this many classes, the votes at each point are held sparsely.
KNN_DENSE_VOTE_CLASSES = 8

# --- Resampling and selection ---------------------------------------------------------------------

# Folds are solved together up to this many, and this many values in their summaries.
FOLD_SHORTCUT_FOLDS = 256
FOLD_SHORTCUT_VALUES = 2_000_000
# Submodels share passes up to this many parameters, and values in their Hessians.
SUBMODEL_PARAMETERS = 1_000
SUBMODEL_HESSIAN_VALUES = 2_000_000
# The models that start from one larger model.
SUBMODEL_CHAIN_LINKS = 8
# The fits that a stepwise search keeps, in case it comes back to them.
SELECTION_FITS_KEPT = 32
BEST_SUBSETS_VALUES = 200_000  # in the nodes that branch and bound works on together

# --- Inference ------------------------------------------------------------------------------------

# The values in a block that holds several copies of a few rows.
EFFECT_STACKED_VALUES = 100_000
EFFECT_LEVELS_AT_ONCE = 8  # at least, which share one reading of the rows
# Contrasts and gradients with more values are held sparse, if few enough of those are not zero.
SPARSE_MATRIX_VALUES = 20_000
SPARSE_MATRIX_COST = 8  # of a sparse value, in dense ones
# These rows are enough to show that most pairs of factors are crossed.
NESTING_FIRST_ROWS = 100
INTERVAL_GRADIENT_VALUES = 1_000_000  # held at a time
# The rows at a time of a matrix that may be too large to write out.
COVARIANCE_SLICE_ROWS = 64
# Rows' partial leverages are found this many values at a time, which stay in cache.
LEVERAGE_RUN_VALUES = 100_000
WILD_DRAW_VALUES = 200_000  # bootstrap draws times clusters, at a time
CONTRASTS_JUDGED = 2_048  # at a time, for their variances or for too few clusters
SPARSE_CONTRASTS_JUDGED = 256  # likewise, and fewer, since together they touch fewer columns

# --- Frames ---------------------------------------------------------------------------------------

# The most values that loading one part may copy; a smaller table is converted once and for all.
FRAME_PART_VALUES = 1 << 20
# Chunks shorter than this cost more to visit one by one than to copy together.
FRAME_SHORT_CHUNK = 4096
# In a column of a wide row-major array each value costs a cache line, so it is read only once.
FRAME_LONGEST_STRIDE = 32
# Python codes this many texts sooner than Arrow can be asked to.
PYTHON_CODED_TEXTS = 100
SUBSET_MARKED_ROWS = 1 << 16  # at a time

# --- Files ----------------------------------------------------------------------------------------

# Chunks are this large, or smaller in proportion if cells are shorter than usual. In a large
# file of long cells or of decimals, they are up to twice as large.
CSV_CHUNK_BYTES = 8 << 20
CSV_USUAL_CELL_BYTES = 10
CSV_BATCH_CELLS = 1 << 18
# Arrow parses a block and then converts it column by column, which is a third quicker if the block
# stays in cache. Each column of a block has a fixed cost, so wide files get larger blocks.
CSV_PARSED_BYTES = 1 << 20
CSV_PARSED_COLUMN_BYTES = 4 << 10
# Each thread needs about ten times the size of a chunk in memory.
CSV_THREADS = 4
WORKBOOK_BLOCK_BYTES = 1 << 22
# A block takes ten times as much memory once it is parsed.
JSON_BLOCK_BYTES = 2 << 20
JSON_RUN_RECORDS = 1 << 14
PARQUET_PROBE_ROWS = 64
PARQUET_BUFFER_BYTES = 1 << 16
# Parts read early are kept, as threads ask slightly out of order.
PARQUET_LOOK_AHEAD = 8
# pyreadstat makes a Python object of each cell. Chunks are still large, since a compressed file has
# no index and is scanned from its start for each chunk.
STAT_FILE_CHUNK_CELLS = 1 << 22
# A stream's rows stay in memory up to this size, and go to a temporary file in parts after that.
SPOOL_MEMORY_BYTES = 80 << 20
SPOOL_PART_BYTES = 16 << 20
# A model file lists an array up to this size, and packs a larger one.
MODEL_FILE_LISTED_VALUES = 400

# --- Clusters -------------------------------------------------------------------------------------

# No task, and not the driver, merges more summaries than this.
MERGE_FAN_IN = 16
# A pickled summary travels through Spark in cells of this size, and batches of this many.
SPARK_CELL_BYTES = 1 << 10
SPARK_CELLS_A_BATCH = 1 << 12
SPARK_PIECE_BYTES = 8 << 20
# Summaries larger than this in total are merged on an executor. Spark fails a job whose results
# pass spark.driver.maxResultSize, and by default the driver's heap is no larger than that.
SPARK_COLLECTED_BYTES = 32 << 20

# --- Fits by group --------------------------------------------------------------------------------

TILE_VALUES = 200_000  # of the design matrix, in a tile of groups; these stay in cache
TILE_SIZE_RATIO = 1.2  # of a tile's largest group to its smallest, which bounds the padding
GROUPED_HELD_VALUES = 40_000_000  # up to which rows are arranged in tiles once, and kept
STACKED_COLUMNS = 60  # past which each group is fitted alone
STACKED_STEPS = 20  # after which a group is fitted alone, as it is probably separated

# --- Random effects and smooths -------------------------------------------------------------------

WHITENING_ROWS = 2_000  # from which random slopes are centred and scaled
UNCHAINED_EFFECTS = 100  # beside the largest factor's, up to which no pass looks for nesting
LEVEL_RUN_VALUES = 50_000  # of levels' products with the fixed columns; these stay in cache
SPARSE_VALUE_COST = 20  # or a row's, in dense values, of a product with the fixed columns' scaling
CROSSED_PAIRS = 10_000_000  # of crossed effects that share a level, up to which they are listed
SPARSE_RUN_VALUES = 250_000  # of levels' products with the inverse for crossed factors
