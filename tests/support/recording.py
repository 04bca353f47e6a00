"""The recording driver, and arrays that have an address and a shape but no memory."""

import ctypes
import itertools
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
from conftest import ROOT

from kbuild.build.toolchain.locate import cuda_roots
from kbuild.runtime import driver
from kbuild.runtime.dtypes import DTYPES

INCLUDE = next(root / "include" for root in cuda_roots() if (root / "include/cuda.h").exists())
SCRATCH = 1 << 60  # where the driver allocates


def build_driver(folder):
    path = folder / "libcuda.so"
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{INCLUDE}",
        ROOT / "tests/support/recording_driver.c",
    ]
    subprocess.run([*command, "-o", path], check=True)
    return path


class Array:
    """As much of a CuPy array as kbuild uses."""

    def __init__(self, shape, dtype="f32", address=1 << 44, device=0, strides=None):
        """`strides` are in elements, and dense if they are left out. The attribute is in bytes."""
        self.shape, self.ndim = tuple(shape), len(shape)
        self.dtype = DTYPES[dtype].numpy if isinstance(dtype, str) else np.dtype(dtype)
        self.itemsize = self.dtype.itemsize
        dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = strides or dense
        self.strides = tuple(stride * self.itemsize for stride in strides)
        axes = zip(shape, strides, dense, strict=True)
        is_dense = 0 in shape or all(size == 1 or own == usual for size, own, usual in axes)
        self.data = SimpleNamespace(ptr=address, device_id=device)
        self.device, self.flags = SimpleNamespace(id=device), SimpleNamespace(c_contiguous=is_dense)


class Recorder:
    def __init__(self, path, monkeypatch):
        self.path, self.cuda, self._monkeypatch = path, ctypes.CDLL(str(path)), monkeypatch
        self.cuda.take_notes.restype = ctypes.c_char_p
        self.cuda.set_capturing(0)
        self.cuda.set_driver_version(99000)
        self.stream, self.ordinal, self._ordinals = 0, 0, itertools.count()
        addresses = itertools.count(1 << 50, 1 << 44)
        cuda = SimpleNamespace(
            get_current_stream=lambda device: SimpleNamespace(ptr=self.stream),
            Device=lambda ordinal: memoryview(b""),
        )
        empty = lambda shape, dtype: Array(shape, dtype, next(addresses), self.ordinal)  # noqa: E731
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, cuda=cuda, empty=empty))  # fmt: skip
        self.serve("kbuild")
        self.notes()

    def serve(self, package):
        """Stand in for the driver of kbuild's runtime, or of a wheel's copy."""
        self._monkeypatch.setattr(f"{package}.runtime.driver.library", lambda: self.cuda)
        self._monkeypatch.setattr(f"{package}.runtime.driver._GPUS", {})
        self._monkeypatch.setattr(f"{package}.runtime.scratch._KEPT", {})

    def become(self, card):
        """As a new device, since what a card is gets remembered."""
        self.ordinal = next(self._ordinals)
        self.cuda.set_name(card.name.encode())
        limits = {number: getattr(card, key) for key, number in driver.LIMIT_ATTRIBUTES.items()}
        limits |= {0: self.ordinal, 75: card.arch.number // 10, 76: card.arch.number % 10}
        for number, value in {**limits, 120: card.max_cluster > 1}.items():
            self.cuda.set_attribute(number, value)

    def learn(self, entries):
        for kernel in (kernel for entry in entries for kernel in entry.read().kernels):
            for index, size in enumerate([*(p.size for p in kernel.parameters), 0]):
                self.cuda.set_size(kernel.symbol.encode(), index, size)

    def notes(self):
        return [line.split(" ") for line in self.cuda.take_notes().decode().splitlines()]
