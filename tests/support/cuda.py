"""Runs a CUDA kernel's source on the CPU, so that its indexing is tested without a GPU. Its instructions are not."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from omlx.core.devices.cuda import nvrtc

# The threads of a block take turns: each runs until it needs the others, which all come to the same place.
_PROGRAM = """
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <ucontext.h>
#include <utility>
using std::min;
#define __shared__ static
#define __global__
#define __device__
#define __launch_bounds__(...)
#define INSTRUCTIONS
struct Half {
    unsigned short bits;
    Half() = default;
    Half(float value) : bits((std::bit_cast<unsigned>(value) + 0x8000) >> 16) {}
    operator float() const { return std::bit_cast<float>(unsigned(bits) << 16); }
};
static struct { int x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t launcher, threads[256];
static char stacks[256][1 << 16];
static enum { RUNNING, WAITING, ENDED } states[256];
static void** arguments;
static void pass() { swapcontext(&threads[threadIdx.x], &launcher); }
static void __syncthreads() { states[threadIdx.x] = WAITING; pass(); }
static float __shfl_xor_sync(unsigned, float value, int gap) {
    static float values[256];
    values[threadIdx.x] = value; pass();
    value = values[threadIdx.x ^ gap]; pass();
    return value;
}
static unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= ((size_t(high) << 32 | low) >> (choice >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}
static unsigned pack(float low, float high) { return Half(low).bits | Half(high).bits << 16; }
static unsigned multiply_add(unsigned a, unsigned b, unsigned c) {
    auto part = [](unsigned bits) { return std::bit_cast<float>(bits & 0xffff0000); };
    return pack(part(a << 16) * part(b << 16) + part(c << 16), part(a) * part(b) + part(c));
}
static void stream(unsigned* words, const void* from) { memcpy(words, from, 16); }
static void prefetch(const void* from, unsigned size) { if (size) (void)((const volatile char*)from)[size - 1]; }
static void __syncwarp() { pass(); }
static void release_add(int* counter, int more) { *counter += more; }
static int acquire(const int* counter) { return pass(), *counter; }
static int atomicAdd(int* total, int more) { return (*total += more) - more; }
static float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
static int __float_as_int(float value) { return std::bit_cast<int>(value); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float dot(unsigned a, unsigned b) {
    auto part = [](unsigned bits) { return std::bit_cast<float>(bits & 0xffff0000); };
    return part(a) * part(b) + part(a << 16) * part(b << 16);
}
// The fragments of mma.m16n8k16, as NVIDIA's PTX manual lays them out.
static void mma(float* sums, const unsigned* upper, const unsigned* lower, const unsigned* inputs) {
    static const unsigned *a[2][256], *b[256];
    const int lane = threadIdx.x;
    a[0][lane] = upper, a[1][lane] = lower, b[lane] = inputs; pass();
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++)
            sums[i] += dot(a[i / 2][lane / 4 * 4 + k / 2][k % 2],
                           b[lane / 32 * 32 + (lane % 4 * 2 + i % 2) * 4 + k / 2][k % 2]);
    pass();
}
SOURCE
template <typename... Each, size_t... At>
static void call(void (*function)(Each...), std::index_sequence<At...>) { function(*(Each*)arguments[At]...); }
template <typename... Each>
static void call(void (*function)(Each...)) { call(function, std::index_sequence_for<Each...>()); }
static void kernel() { call(KERNEL), states[threadIdx.x] = ENDED; }
extern "C" void launch(void** pointers, int width, int height, int depth, int size) {
    arguments = pointers, blockDim.x = size, gridDim = {width, height, depth};
    for (int block = 0; block < width * height * depth; block++) {
        blockIdx = {block % width, block / width % height, block / width / height};
        for (int i = 0; i < size; i++) {
            getcontext(&threads[i]);
            threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, threads[i].uc_link = &launcher;
            makecontext(&threads[i], kernel, 0);
            states[i] = RUNNING;
        }
        while (std::count(states, states + size, ENDED) < size) {
            if (!std::count(states, states + size, RUNNING)) std::replace(states, states + size, WAITING, RUNNING);
            for (int& i = threadIdx.x = 0; i < size; i++)
                if (states[i] == RUNNING) swapcontext(&launcher, &threads[i]);
        }
    }
}
"""


def launch(name, compiled_source, inputs, output_shapes, output_dtypes, scalars, grid, threadgroup, **options):
    """In place of `mx.fast.precompiled_cuda_kernel`, with the source for its machine code."""
    outputs = [mx.full(shape, mx.nan).astype(dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
    # These are views, so that a kernel which writes to an input changes it, as on a GPU.
    buffers = [np.asarray(mx.contiguous(array).view(mx.uint8)) for array in inputs + outputs]
    arguments = [ctypes.c_void_p(buffer.ctypes.data) for buffer in buffers]
    arguments += map(ctypes.c_int, scalars)
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    _library(compiled_source).launch(pointers, grid[0] // threadgroup[0], *grid[1:], threadgroup[0])
    return [mx.array(data).view(dtype) for data, dtype in zip(buffers[len(inputs) :], output_dtypes, strict=True)]


@functools.cache
def _library(source):
    program = _PROGRAM.replace("SOURCE", source.decode())
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = [
            "g++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            f"-I{Path(nvrtc.__file__).with_name('csrc')}",
            "-xc++",
            "-",
            "-o",
            file.name,
        ]
        subprocess.run(command, input=program, text=True, check=True)
        return ctypes.CDLL(file.name)
