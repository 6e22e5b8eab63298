"""Ways around what MLX's CUDA build runs slowly."""

import mlx.core as mx


def wait_for(result: mx.array) -> None:
    """Keep the host from running ahead of `result`. Without CUDA this does nothing.

    On an H100, MLX lets the host get a thousand kernels ahead of the card, which is a whole step.
    """
    if mx.cuda.is_available():
        mx.eval(result)
