"""The BLAS libraries that NumPy and SciPy have loaded."""

from functools import cache
from typing import Any

# The processors, by OpenBLAS's names, for which it has such kernels.
_WITH_AVX_512 = ("SkylakeX", "Cooperlake", "SapphireRapids")


@cache
def blas_libraries() -> list[Any]:
    """Return threadpoolctl's controller of each."""
    import scipy.linalg  # noqa: F401  SciPy brings its own BLAS, which must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def has_small_matrix_kernels() -> bool:
    """Whether BLAS multiplies small matrices where they lie, without first packing them."""
    cores = [getattr(library, "architecture", None) for library in blas_libraries()]
    return bool(cores) and all(core in _WITH_AVX_512 for core in cores)
