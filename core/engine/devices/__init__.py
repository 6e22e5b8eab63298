"""Everything that differs between Metal, CUDA and the CPU."""


def prepare() -> None:
    """Do what must be done before MLX is first imported."""
    from omlx.core.engine.devices import blas, host

    if host.device_kind() == "cpu":
        blas.load()
