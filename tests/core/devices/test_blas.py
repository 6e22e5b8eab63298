import ctypes
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from xxhash import _xxhash

from omlx.core.devices import host
from omlx.core.devices.cpu import blas

pytestmark = pytest.mark.skipif(sys.platform != "linux" or host.device_kind() != "cpu", reason="needs MLX's CPU build")

# On each side of every tile, block and choice of kernel.
SHAPES = [(1, 1, 1), (1, 97, 769), (2, 5, 3), (3, 200, 64), (7, 65, 129), (16, 191, 1601), (50, 67, 33), (197, 99, 260)]


def embedded(random, rows, columns, order, margin):
    """A matrix inside a larger, unaligned one, and its leading dimension."""
    whole = np.asarray(random.standard_normal((rows + 3 * margin, columns + 3 * margin), np.float32), order=order)
    return whole[margin : rows + margin, margin : columns + margin], whole, max(whole.strides) // 4


def check_sgemm(library, shape, transposes=(False, True), alpha=1.0, beta=0.0, order="C", margin=1):
    (m, n, k), random = shape, np.random.default_rng(0)
    a, _, lda = embedded(random, *((k, m) if transposes[0] else (m, k)), order, margin)
    b, _, ldb = embedded(random, *((n, k) if transposes[1] else (k, n)), order, margin)
    c, around, ldc = embedded(random, m, n, order, margin)
    expected = around.copy()
    product = (a.T if transposes[0] else a) @ (b.T if transposes[1] else b)
    expected[margin : m + margin, margin : n + margin] = alpha * product + beta * c
    if beta == 0:
        c[:] = np.nan
    pa, pb, pc = (ctypes.c_void_p(matrix.ctypes.data) for matrix in (a, b, c))
    layout = 101 if order == "C" else 102, 111 + transposes[0], 111 + transposes[1]
    library.cblas_sgemm(*layout, m, n, k, ctypes.c_float(alpha), pa, lda, pb, ldb, ctypes.c_float(beta), pc, ldc)
    np.testing.assert_allclose(around, expected, atol=1e-3, err_msg=f"{shape} {transposes} {alpha} {beta} {order}")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_the_fast_path_is_built():
    assert blas.missing() is None
    assert blas.load()


@pytest.mark.parametrize("path", blas.libraries(), ids=lambda path: path.name)
def test_sgemm_equals_numpy(path):
    library = ctypes.CDLL(str(path))
    transposes = itertools.product([False, True], repeat=2)
    for shape, transposed, scales, order in itertools.product(
        [*SHAPES, (4, 9, 0), (0, 3, 3)], transposes, [(1, 0), (-0.5, 1), (2, 0.25)], "CF"
    ):
        check_sgemm(library, shape, transposed, *scales, order)


@pytest.mark.parametrize("path", blas.libraries(), ids=lambda path: path.name)
def test_whole_matrices_are_multiplied_as_a_layers_weights_are(path):
    for shape, beta in itertools.product(SHAPES, (0, 1)):
        check_sgemm(ctypes.CDLL(str(path)), shape, beta=beta, margin=0)


def test_several_threads_may_multiply_at_once():
    library = ctypes.CDLL(str(blas.libraries()[-1]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda shape: check_sgemm(library, shape), [(40, 500, 300)] * 100))


def test_workers_follow_the_affinity_and_sleep_when_idle():
    code = """
import os, pathlib, time
os.sched_setaffinity(0, {cores})
from omlx.core.devices.cpu import blas
blas.load()
import mlx.core as mx
mx.eval(mx.ones((300, 300)) @ mx.ones((300, 300)))
def states():
    stats = [path.read_text().split() for path in pathlib.Path("/proc/self/task").glob("*/stat")]
    return "".join(stat[2] for stat in stats if stat[1] == "(omlx-kernels)")
deadline = time.monotonic() + 20
while set(states()) - {{"S"}} and time.monotonic() < deadline:
    time.sleep(0.01)
print(states())
"""
    cores = os.sched_getaffinity(0)
    assert python(code.format(cores={min(cores)})) == ""
    assert python(code.format(cores=cores)) == "S" * (blas.num_threads() - 1)


@pytest.mark.parametrize(("text", "cores"), [("50000 100000", 1), ("max 100000", None)])
def test_threads_follow_a_container_quota(tmp_path, monkeypatch, text, cores):
    monkeypatch.setattr(blas, "_CPU_QUOTA", tmp_path / "cpu.max")
    unlimited = blas.num_threads()
    (tmp_path / "cpu.max").write_text(text)
    assert blas.num_threads() == (cores or unlimited)


def test_without_the_libraries_the_user_is_told_and_models_run_on_mlxs_operations():
    code = """
import sys
from omlx.core.devices.cpu import blas
blas.__file__ = "/nowhere/blas.py"
print(blas.load(), blas.missing(), "mlx" in sys.modules)
from mlx import nn
from omlx.core.config.settings import Settings
from omlx.core.devices.device import Device
print(Device(Settings()).tune(nn.Sequential(nn.Linear(64, 64))))
"""
    told, tag = python(code).splitlines()
    assert told.startswith("False") and "C compiler" in told and told.endswith("False")
    assert tag == "cpu stock"


def test_a_stale_library_is_left_unused_with_advice_to_rebuild(tmp_path, monkeypatch):
    # Any other library lacks omlx's exports, as one built from older source does.
    (tmp_path / "_kernels128.abi3.so").symlink_to(_xxhash.__file__)
    monkeypatch.setattr(blas, "__file__", str(tmp_path / "blas.py"))
    monkeypatch.setattr(blas, "libraries", blas.libraries.__wrapped__)
    assert not blas.load.__wrapped__() and "built from other source" in blas.missing()


def test_no_request_is_sent_to_an_mlx_that_was_imported_first():
    assert python("import mlx.core; from omlx.core.devices.cpu import kernels; print(kernels.available())") == "False"
