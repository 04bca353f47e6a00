"""Time CUB as a peer. Its reductions launch from host code, so they cannot be a recipe."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.locate import find_program
from kbuild.measure.bench.timing import StreamOperation

FUNCTIONS = ("row_max", "row_sum")


def build(folder, arch):
    nvcc = find_program("nvcc")
    library = Path(folder, "libcub_peer.so")
    source = Path(__file__).with_suffix(".cu")
    options = ["-O3", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", f"-L{nvcc.parent.parent}/lib"]
    subprocess.run([nvcc, *options, source, "-o", library], check=True)
    return library


@dataclass(frozen=True)
class CubPeer:
    library: Path
    function: str
    name: str = "CUB"

    def prepare(self, buffers):
        function = getattr(ctypes.CDLL(str(self.library)), self.function)
        plan = buffers.plan
        rows, cols = plan.inputs[0].shape
        stream = ctypes.c_void_p(buffers.device.stream)
        temp_bytes = ctypes.c_size_t()

        def call(temp, addresses):
            arrays = [ctypes.c_void_p(addresses[b.name]) for b in (*plan.inputs, *plan.outputs)]
            storage = (ctypes.c_void_p(temp), ctypes.byref(temp_bytes))
            if error := function(*storage, rows, cols, stream, *arrays):
                raise CannotRun(f"CUB returned error {error}")

        call(
            None, buffers.sets[0].addresses
        )  # Given no temporary storage, CUB says how much it needs.
        temp = buffers.device.allocate(buffers.scope, temp_bytes.value)
        return StreamOperation(buffers, lambda addresses: call(temp, addresses))
