"""Find 32-bit offsets that wrap at a shape that is too large to run.

A few blocks of each launch run on the CPU device, over buffers that have no memory: a load gives
zeros, and a store is dropped. The data is made up, so nothing but a wrapped offset counts.
"""

from __future__ import annotations

import math

import numpy as np

from kbuild.device.cpu import CpuDevice
from kbuild.device.emulator import abi
from kbuild.device.emulator.execute import Memory, RunOptions, Stopped
from kbuild.device.emulator.launcher import Launcher
from kbuild.device.emulator.translate import Tracking
from kbuild.device.program import Program
from kbuild.plan.plan import Plan

_MOST_INSTRUCTIONS = 1 << 27  # for each cluster
_ALL_FINDINGS = 0xFF
_TELLING_ENDS = (
    abi.LaunchStatus.WRAPPED_OFFSET,
    abi.LaunchStatus.UNSUPPORTED,
    abi.LaunchStatus.TOO_LARGE,
)


def may_wrap(plan: Plan) -> bool:
    """Return whether any buffer is large enough for a 32-bit offset into it to wrap."""
    return any(buffer.nbytes > 1 << 31 for buffer in plan.buffers.values())


def check_offsets(program: Program, time_limit: float) -> None:
    """Raise KernelFault if an offset wraps in the last, the first or a middle block of a launch.

    Raise CannotRun if the CPU device cannot run those blocks.
    """
    if not may_wrap(program.plan):
        return
    executable = CpuDevice().load(program)
    buffers = {
        name: Memory(
            f"`{name}` ({buffer})",
            np.zeros(0, np.uint8),
            buffer.dtype.size,
            offset=buffer.offset_bytes,
            hollow_bytes=buffer.nbytes,
        )
        for name, buffer in program.plan.buffers.items()
    }
    launcher = Launcher(executable, program, buffers)
    launcher.log.site_findings[:, abi.WAIVED] = _ALL_FINDINGS
    launcher.set_up()
    for index, launch in enumerate(program.launches):
        last = math.prod(launch.grid) // math.prod(launch.cluster) - 1
        # The last block may have no work, if the grid is rounded up or is dealt out in turns.
        for cluster in dict.fromkeys((last, 0, last * 7 // 8)):
            options = RunOptions(
                time_limit,
                1,
                _MOST_INSTRUCTIONS,
                tracking=Tracking.WIDE_OFFSETS,
                only_cluster=cluster,
            )
            try:
                launcher.launch(index, options, executable.new_history())
            except Stopped as stop:
                if stop.ending in _TELLING_ENDS:
                    raise launcher.explain(stop, options) from None
