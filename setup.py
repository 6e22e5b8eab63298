"""Builds the CPU kernels on Linux. Everything else about the package is in pyproject.toml."""

import sys

from setuptools import Extension, setup

kernels = Extension("omlx.core.engine.devices._sgemm", ["core/engine/devices/sgemm.c"], optional=True)
setup(ext_modules=[kernels] if sys.platform == "linux" else [])
