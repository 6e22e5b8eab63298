"""Everything that differs between Metal, CUDA and the CPU."""

import os
import resource

from omlx.core.errors import OmlxError

# Importing mlx-lm sets the hard limit on open files to this.
_OPEN_FILES = 4096


def prepare() -> None:
    """Set up the process for its device. Call this before MLX is first imported."""
    from omlx.core.devices import host
    from omlx.core.devices.cpu import blas

    _check_open_files()
    host.limit_malloc_arenas()
    kind = host.device_kind()
    if kind == "cpu":
        blas.load()
    elif kind == "cuda":
        # Capturing and updating a step's CUDA graphs takes the host longer than launching its kernels.
        os.environ.setdefault("MLX_USE_CUDA_GRAPHS", "0")
        # With this check on, MLX raises after a few hundred attention shapes, which a server sees within hours.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
        # MLX would multiply float32 with ten bits of mantissa, and a batch would then differ from a lone request.
        os.environ.setdefault("MLX_ENABLE_TF32", "0")


def _check_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < _OPEN_FILES:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, _OPEN_FILES))
        except (ValueError, OSError):
            problem = f"mlx-lm must be allowed to open {_OPEN_FILES:,} files, and the hard limit here is {hard:,}."
            raise OmlxError(f"{problem} Start omlx from a shell where `ulimit -n` was not lowered.") from None
