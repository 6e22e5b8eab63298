"""Everything that differs between Metal, CUDA and the CPU."""

import os


def prepare() -> None:
    """Do what must be done before MLX is first imported."""
    from omlx.core.engine.devices import blas, host

    host.share_heaps()
    kind = host.device_kind()
    if kind == "cpu":
        blas.load()
    elif kind == "cuda":
        # Capturing and updating a step's CUDA graphs takes the host longer than launching its kernels.
        os.environ.setdefault("MLX_USE_CUDA_GRAPHS", "0")
        # MLX would raise once it has seen a few hundred shapes of attention, as any server does within hours.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
