"""The sizes of `base/tuning.py`, shrunk so that the routes for large data run on a few rows."""

from contextlib import ExitStack, contextmanager
from random import Random
from unittest.mock import patch

from betahat.base import tolerances, tuning
from betahat.design.layout import lay_out, place_terms

# For each size, a value that small data passes.
SHRUNK = {
    # Passes over the rows
    "BATCH_ROWS": 150,
    "GLANCE_ROWS": 128,
    "COPIED_BATCH_VALUES": 10,
    "COPIED_BATCH_ROWS": 100,
    "SPARSE_VALUES_A_ROW": 1,
    "TASKS_A_PASS": 1,
    "BATCHES_A_TASK": 2,
    "PARTS_IN_FLIGHT": 1,
    # Blocks of the design
    "BLOCK_VALUES": 700,
    "BLOCK_ROWS": 110,
    "NARROW_BLOCK_ROWS": 110,
    "NARROW_VALUES_A_ROW": 1,
    "WIDE_BLOCK_VALUES": 700,
    "WIDE_BLOCK_ROWS": 80,
    "WORKING_BLOCK_VALUES": 10,
    "WORKING_BLOCK_ROWS": 90,
    "KEPT_BLOCKS": 0,
    "CACHED_BLOCK_VALUES": 10,
    "FETCHED_VALUES": 10,
    "BLAS_THREADED_WIDTH": 5,
    "BLAS_UNTHREADED_VALUES": 10,
    "CACHE_LINE_VALUES": 3,
    "ALIGNED_BLOCK_ROWS": 1,
    "TRANSPOSED_VALUES": 20,
    "WRITTEN_INDICATORS": 1,
    "DENSE_CROSSTAB_CELLS": 64,
    "SPARSE_PRODUCT_VALUES": 10,
    "UNWRITTEN_GRAM_LEVELS": 2,
    "SHARED_PREDICTION_ROWS": 8,
    # Learning the design
    "HEAD_START_ROWS": 100,
    "CENSUS_STACKED_VALUES": 700,
    "CENSUS_MATRIX_VALUES": 40,
    "CHECKSUM_CACHED_LABELS": 1,
    "CACHED_LEVELS": 1,
    "CENTRE_FEWEST_ROWS": 15,
    "CENTRE_SAMPLE_VALUES": 10,
    "IMPUTATION_SAMPLE": 32,
    "IMPUTATION_ALL_SAMPLES": 10,
    "IMPUTATION_LEAST_SAMPLE": 16,
    "SCANNED_KNOTS": 1,
    "COUNTED_RANGE": 1,
    # Groups
    "GROUP_TABLE_ENTRIES_A_VALUE": 0,
    "GROUP_TABLE_ENTRIES": 1,
    "SHORT_GROUP_TABLE_ENTRIES": 1,
    "PENDING_GROUP_LABELS": 10,
    "PENDING_GROUP_PAIRS": 10,
    "GROUPS_A_PENDING_ROW": 1,
    # Random effects and smooths
    "WHITENING_ROWS": 20,
    "UNCHAINED_EFFECTS": 0,
    "LEVEL_RUN_VALUES": 10,
    "SPARSE_VALUE_COST": 1,
    "CROSSED_PAIRS": 10,
    "SPARSE_RUN_VALUES": 40,
    # Quantiles and ranks
    "QUANTILE_FIRST_CELLS": 16,
    "QUANTILE_LATER_CELLS": 8,
    "MEDIAN_BRACKET_ERRORS": 0.5,
    "MEDIAN_KEPT_PER_SAMPLED": 1,
    "RANKING_PIECE_ROWS": 50,
    "RANKING_THREADED_ROWS": 100,
    "RANKING_WINDOW": 16,
    # Linear algebra
    "CHOLESKY_PANEL": 3,
    "ELIMINATED_LEVELS": 2,
    "WEIGHTED_PRODUCT_VALUES": 10,
    "WEIGHTED_PRODUCT_ROWS": 40,
    "PRODUCT_TILE_ROWS": 16,
    "PRODUCT_PANEL": 2,
    "PRODUCT_FEWEST_TILES": 1,
    "PRODUCT_TILED_COLUMNS": 12,
    "REFLECTION_PANEL": 2,
    # Likelihoods
    "LOGS_AT_ONCE": 3,
    "SOFTMAX_PAIRED_CLASSES": 1,
    "SOFTMAX_WIDE_PRODUCT_COLUMNS": 8,
    "DEAR_HESSIAN_PRODUCTS": 10,
    "QUASI_NEWTON_MEMORY": 3,
    "START_FEWEST_ROWS": 60,
    "START_MOST_ROWS": 60,
    "START_HELD_VALUES": 600,
    "START_HELD_SHARE": 0.1,
    "START_MOST_ROWS_A_COLUMN": 10,
    "START_ROWS_A_COLUMN": 2,
    # Robust fits
    "ROBUST_START_ROWS": 60,
    "ROBUST_START_ROWS_A_COLUMN": 2,
    "ROBUST_BRACKET_CELLS": 16,
    "ROBUST_REMEMBERED_STEPS": 2,
    # Quantile regression
    "QUANTILE_NEAR_ROWS": 12,
    "QUANTILE_NEAR_ROWS_A_COLUMN": 4,
    "QUANTILE_START_MULTIPLE": 2,
    "QUANTILE_SORTED_ROWS": 2,
    "QUANTILE_SPARSE_COLUMNS": 1,
    "QUANTILE_GUIDED_COLUMNS": 1,
    "QUANTILE_GUIDE_STEPS": 6,
    # Fixed effects
    "SINGLETON_PASSES": 1,
    "TRACED_ROWS": 10,
    "TRACED_ROWS_A_LEVEL": 2,
    "ABSORB_FIRST_STEPS": 1,
    "ABSORB_COST_OF_PRODUCT": 0,
    "ABSORB_FORMED_PRODUCTS": 10,
    "ABSORB_FACTOR_ENTRIES": 1,
    "ABSORB_CELLS_AT_ONCE": 10,
    "ABSORB_DENSE_CELLS_A_ROW": 0,
    # Penalised fits
    "PENALIZED_GLADLY_HELD_VALUES": 10,
    "PENALIZED_GLADLY_STREAMED": 1,
    "PENALIZED_MOST_STREAMED": 8,
    "PENALIZED_STREAMED_PRODUCTS": 500,
    "KERNEL_ROWS": 0,
    "KERNEL_COEFFICIENTS": 0,
    "RIDGE_PRODUCTS_A_VALUE": 0,
    "PENALIZED_ALWAYS_STREAMED": 0,
    "STACKED_COEFFICIENTS": 1,
    "PATH_HESSIAN_VALUES": 500,
    "PATH_STACKED_VALUES": 500,
    "PATH_LOOK_AHEAD": 3,
    "PATH_ANCHOR_SPACING": 2,
    "PATH_KEPT_VALUES": 10,
    "FEWEST_ADMITTED": 1,
    "FEWEST_JOINING": 1,
    "TABULATED_COLUMNS": 2,
    "TABULATED_SPARSE_VALUES": 10,
    "PRECONDITIONED_COLUMNS": 2,
    "RIDGE_REFACTORINGS": 1,
    "HELD_VALUES_AT_ONCE": 600,
    "HELD_VALUES_A_TASK": 600,
    "TRANSPOSED_ROWS": 70,
    "STREAMED_RUN_VALUES": 10,
    "STREAMED_RUN_ROWS": 70,
    # Discriminants
    "INDICATOR_SUM_CLASSES": 1,
    "CLASS_PROBE_ROWS": 3,
    "CLASS_GATHERED_VALUES": 200,
    "QDA_COORDINATES": 4,
    # Nearest neighbours
    "KNN_TREE_COLUMNS": 0,
    "KNN_TREE_QUERIES": 90,
    "KNN_SCAN_QUERIES": 90,
    "KNN_TILE_QUERIES": 32,
    "KNN_TILE_POINTS": 64,
    "KNN_PAIRS": 500,
    "KNN_DIFFERENCES": 500,
    "KNN_INDICATORS": 2,
    "KNN_DENSE_VOTE_CLASSES": 1,
    # Resampling and selection
    "FOLD_SHORTCUT_FOLDS": 1,
    "FOLD_SHORTCUT_VALUES": 10,
    "SUBMODEL_PARAMETERS": 8,
    "SUBMODEL_HESSIAN_VALUES": 10,
    "SUBMODEL_CHAIN_LINKS": 2,
    "SELECTION_FITS_KEPT": 1,
    "BEST_SUBSETS_VALUES": 10,
    # Inference
    "EFFECT_STACKED_VALUES": 5_000,
    "EFFECT_LEVELS_AT_ONCE": 2,
    "SPARSE_MATRIX_VALUES": 1,
    "SPARSE_CONTRASTS_JUDGED": 3,
    "SPARSE_MATRIX_COST": 0,
    "NESTING_FIRST_ROWS": 2,
    "INTERVAL_GRADIENT_VALUES": 50,
    "COVARIANCE_SLICE_ROWS": 2,
    "LEVERAGE_RUN_VALUES": 50,
    "WILD_DRAW_VALUES": 5_000,
    "CONTRASTS_JUDGED": 5,
    # Frames
    "FRAME_PART_VALUES": 400,
    "FRAME_SHORT_CHUNK": 16,
    "FRAME_LONGEST_STRIDE": 0,
    "PYTHON_CODED_TEXTS": 0,
    "SUBSET_MARKED_ROWS": 50,
    # Files
    "CSV_CHUNK_BYTES": 30_000,
    "CSV_USUAL_CELL_BYTES": 1,
    "CSV_BATCH_CELLS": 2_000,
    "CSV_PARSED_BYTES": 4_000,
    "CSV_PARSED_COLUMN_BYTES": 1,
    "CSV_THREADS": 1,
    "PARQUET_PROBE_ROWS": 2,
    "PARQUET_LOOK_AHEAD": 1,
    "STAT_FILE_CHUNK_CELLS": 1_500,
    "SPOOL_MEMORY_BYTES": 1_000,
    "SPOOL_PART_BYTES": 20_000,
    "MODEL_FILE_LISTED_VALUES": 1,
    # Clusters
    "MERGE_FAN_IN": 2,
    # Fits by group
    "TILE_VALUES": 300,
    "TILE_SIZE_RATIO": 1.01,
    "GROUPED_HELD_VALUES": 2_000,
    "STACKED_COLUMNS": 6,
    "STACKED_STEPS": 5,
}

# The sizes that keep their values here, and why.
KEPT = {
    name: reason
    for reason, names in {
        "It sets the allocator's state for the rest of the process.": ["KEPT_HEAP_BYTES"],
        "It is read once, on import.": ["CENTRE_SAMPLE_ROWS", "PARQUET_BUFFER_BYTES"],
        "A smaller value would only keep a start from being sampled.": [
            "START_SHARE",
            "START_MOST_COLUMNS",
        ],
        "No draw reads such a file.": [
            "WORKBOOK_BLOCK_BYTES",
            "JSON_BLOCK_BYTES",
            "JSON_RUN_RECORDS",
        ],
        "Spark's executors read it too, and a patch does not reach their processes.": [
            "SPARK_CELL_BYTES",
            "SPARK_CELLS_A_BATCH",
            "SPARK_PIECE_BYTES",
            "SPARK_COLLECTED_BYTES",
        ],
    }.items()
    for name in names
}


@contextmanager
def shrunk(sizes, seed):
    """Shrink no sizes, all of them, or half: one route can hide another."""
    share = {"usual": 0, "some shrunk": 0.5, "all shrunk": 1}[sizes]
    every = [(tuning, name, value) for name, value in SHRUNK.items()]
    every.append((tolerances, "SMALL_DATA_VALUES", 10))  # which gives up only the last digits
    with ExitStack() as patches:
        for owner, name, value in every:
            # Each size has its own draw, so that adding one does not change the others' half.
            if Random(f"{seed} {name}").random() < share:
                patches.enter_context(patch.object(owner, name, value))
        # A cached layout would keep the sizes under which it was made.
        for cached in (lay_out, place_terms):
            cached.cache_clear()
            patches.callback(cached.cache_clear)
        yield
