"""Compiles the kernels in csrc/, with the compiler that MLX has loaded.

`mx.fast.cuda_kernel` would take seconds for each in every process, as it first reads CUDA's headers.
"""

import ctypes
import functools
from importlib.resources import files

import mlx.core as mx

# From cuda.h.
_MULTIPROCESSOR_COUNT = 16


@functools.cache
def compiled(name: str, **constants: int | str | range) -> tuple[str, bytes]:
    """Return a kernel's own name and its machine code. The file calls it KERNEL, and has the constants as macros.

    A range becomes a macro that applies another macro to each of its numbers.
    """
    own_name = "_".join([name, *(str(len(v) if isinstance(v, range) else v) for v in constants.values())])
    lines = [f"#define {key}{_macro(value)}" for key, value in constants.items()]
    return own_name, _compile("\n".join([f"#define KERNEL {own_name}", *lines, _read(f"{name}.cu")]))


@functools.cache
def num_multiprocessors() -> int:
    count = ctypes.c_int()
    if error := ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(count), _MULTIPROCESSOR_COUNT, 0):
        raise RuntimeError(f"The CUDA driver does not describe the GPU (error {error}).")
    return count.value


def _macro(value: int | str | range) -> str:
    if isinstance(value, range):
        return "(apply) " + " ".join(f"apply({number})" for number in value)
    return f' "{value}"' if isinstance(value, str) else f" {value}"


def _read(name: str) -> str:
    return files(__package__).joinpath("csrc", name).read_text()


def _compile(source: str) -> bytes:
    nvrtc, program = ctypes.CDLL(mx.__file__), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, result)
        return result.raw

    names = [file.name for file in files(__package__).joinpath("csrc").iterdir() if file.name.endswith(".cuh")]
    headers = len(names), _strings(*map(_read, names)), _strings(*names)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, *headers)
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, _strings(f"--gpu-architecture={mx.device_info()['architecture']}")):
            raise RuntimeError(f"A CUDA kernel does not compile: {fetch('ProgramLog').decode()}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
