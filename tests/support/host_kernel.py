"""Check a NumPy function in place of a kernel, which needs no compiler."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from kbuild.device.observations import Observations
from kbuild.measure.verify.check import check


class HostSession:
    """Like a GPU's session, it cannot tell what was written."""

    def __init__(self, plan, kernel):
        self._plan = plan
        self._kernel = kernel
        self._memory = {}
        self.write = self._memory.__setitem__
        self.observations = Observations

    def read(self, name):
        return self._memory[name].copy()

    def unwritten(self, name):
        return None

    def last_writer(self, name, index):
        return None

    def poison(self, names, byte):
        for buffer in map(self._plan.buffers.get, names):
            raw = np.full(buffer.size * buffer.dtype.size, byte, np.uint8)
            self._memory[buffer.name] = raw.view(buffer.dtype.numpy).reshape(buffer.shape)

    def run(self, time_limit):
        """The kernel gets its floats in f32. It leaves the masked part of its result unwritten."""
        inputs = {each.name: self._memory[each.name] for each in self._plan.inputs}
        inputs = {n: a if a.dtype.kind in "iu" else a.astype(np.float32) for n, a in inputs.items()}
        (output,) = self._plan.outputs
        with np.errstate(all="ignore"):
            result = self._kernel(**inputs)
            is_written = ~np.ma.getmaskarray(result).reshape(output.shape)
            values = np.asarray(result).astype(output.dtype.numpy).reshape(output.shape)
        self._memory[output.name][is_written] = values[is_written]


def check_on_host(plan, kernel, ptx="", **options):
    session = HostSession(plan, kernel)
    program = SimpleNamespace(plan=plan, built=SimpleNamespace(artifact=SimpleNamespace(ptx=ptx)))
    return check(SimpleNamespace(open=lambda _: nullcontext(session)), program, 1, **options)
