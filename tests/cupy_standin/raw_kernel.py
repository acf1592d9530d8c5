"""`cupy.RawKernel`, compiled for the CPU by g++. See cuda_on_cpu.h for what that can show."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from cupy_standin.array import launch, ndarray


@functools.cache
def _compile(code, name):
    if not shutil.which("g++"):
        pytest.skip("running a CUDA kernel on the CPU needs g++")
    header = Path(__file__).with_name("cuda_on_cpu.h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-include", header]
        source = f"{code}\nEXPORT({name})\n"
        subprocess.run([*command, "-xc++", "-", "-o", library], input=source, text=True, check=True)
        return ctypes.CDLL(str(library))


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name

    def __call__(self, grid, block, args):
        if not (isinstance(grid, tuple) and isinstance(block, tuple)):
            raise TypeError("grid and block must be tuples")
        (blocks,), (threads,) = grid, block
        if not (0 < blocks < 2**31 and 0 < threads <= 1024):
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        library = _compile(self.code, self.name)

        def run(*values):
            # CuPy passes an array as its bare address, and Python's numbers as 64 bits.
            cells = [np.array(v.ctypes.data if isinstance(v, np.ndarray) else v) for v in values]
            addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            kinds = "".join(
                "p" if isinstance(value, np.ndarray) else cell.dtype.char
                for value, cell in zip(values, cells, strict=True)
            )
            library.run.restype = ctypes.c_char_p
            if fault := library.run(blocks, threads, addresses, kinds.encode()):
                raise AssertionError(f"{self.name}: {fault.decode()}")

        launch(run, *args, writes=[each for each in args if isinstance(each, ndarray)])
