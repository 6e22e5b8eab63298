"""Puts a fast `cblas_sgemm` in the place of the reference BLAS that MLX ships for Linux. Imports no MLX."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def load() -> bool:
    """Take over MLX's float32 products. Call it before MLX is imported."""
    spec = find_spec("scipy_openblas32")
    if missing() or not spec or not spec.origin:
        return False
    openblas = ctypes.CDLL(str(next(Path(spec.origin).parent.glob("lib/libscipy_openblas*.so"))), os.RTLD_GLOBAL)
    openblas.scipy_openblas_set_num_threads(1)
    ctypes.CDLL(str(next(Path(__file__).parent.glob("_sgemm*.so"))), os.RTLD_GLOBAL)
    return True


def missing() -> str | None:
    """What is slower and how to fix it, when the fast path is not there."""
    if any(Path(__file__).parent.glob("_sgemm*.so")):
        return None
    return "omlx was installed without a C compiler, so models run many times slower. Install gcc and reinstall omlx."


def resident_bytes(weight_bytes: int, num_parameters: int, capacity: int) -> int:
    """What a model's weights take once tuned."""
    return 4 * num_parameters if 8 * num_parameters <= capacity else weight_bytes


def tokens_per_second(weight_bytes: int, num_active_parameters: int) -> tuple[float, float]:
    """A rough (prefill, decode) speed on this machine."""
    return 2e10 / num_active_parameters, 2.5e9 / num_active_parameters
