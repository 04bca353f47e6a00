"""CUB as a peer. Its reductions launch from host code, so they cannot be a recipe."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.locate import find_program
from kbuild.measure.bench.timing import OnStream

FUNCTIONS = ("row_max", "row_sum")


def build(folder, arch):
    nvcc, library = find_program("nvcc"), Path(folder, "libcub_peer.so")
    source = Path(__file__).with_suffix(".cu")
    options = ["-O3", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", f"-L{nvcc.parent.parent}/lib"]
    subprocess.run([nvcc, *options, source, "-o", library], check=True)
    return library


@dataclass(frozen=True)
class CubRival:
    library: Path
    function: str
    name: str = "CUB"

    def enter(self, rig):
        function = getattr(ctypes.CDLL(str(self.library)), self.function)
        plan, size = rig.plan, ctypes.c_size_t()

        def call(temp, addresses):
            pointers = [addresses[buffer.name] for buffer in (*plan.inputs, *plan.outputs)]
            rest = map(ctypes.c_void_p, (rig.device.stream.handle, *pointers))
            shape = plan.inputs[0].shape
            if code := function(ctypes.c_void_p(temp), ctypes.byref(size), *shape, *rest):
                raise CannotRun(f"CUB returned error {code}")

        call(None, rig.sets[0])
        temp = rig.device.allocate(rig.scope, size.value)
        return OnStream(rig, lambda addresses: call(temp, addresses))
