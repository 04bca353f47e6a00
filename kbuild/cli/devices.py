"""The devices and the Ray cluster that a command runs on. Every command opens them here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TYPE_CHECKING

from kbuild.cli.options import DeviceName
from kbuild.cli.output import Output

if TYPE_CHECKING:
    from kbuild.base.ray_cluster import RayCluster
    from kbuild.device.machine import Machine
    from kbuild.device.pool import DevicePool
    from kbuild.device.worker import DeviceWorker

# The machine that `cli.app.run` was given. None stands for this one.
MACHINE: ContextVar[Machine | None] = ContextVar("machine", default=None)


@contextmanager
def open_cluster(address: str | None) -> Iterator[RayCluster | None]:
    if address is None:
        yield None
        return
    from kbuild.base.ray_cluster import RayCluster

    # Ray prints messages about its workers, which must not mix with the results.
    with redirect_stdout(sys.stderr), closing(RayCluster(address)) as cluster:
        yield cluster


def open_worker(device: DeviceName) -> closing[DeviceWorker]:
    """Return one device. Its process starts at the first call."""
    from kbuild.device.worker import DeviceWorker

    return closing(DeviceWorker.first(device.value, MACHINE.get()))


def another_worker(worker: DeviceWorker) -> DeviceWorker:
    """Return one more process on the device of `open_worker`. The caller closes it."""
    from kbuild.device.worker import DeviceWorker

    return DeviceWorker.first(worker.kind, MACHINE.get())


def open_pool(device: DeviceName, cluster: RayCluster | None) -> closing[DevicePool]:
    """Return all the devices of this machine, or of the cluster."""
    from kbuild.device.pool import DevicePool

    return closing(DevicePool(device.value, cluster, MACHINE.get()))


def announce(
    output: Output, asked: DeviceName, kind: str, target: str | None, on_cluster: bool = False
) -> None:
    """Tell the user when the device that runs the kernels may not be the one they expect."""
    if kind == "cpu" and asked is DeviceName.auto:
        place = "the cluster" if on_cluster else "this machine"
        output.note(f"note: {place} has no NVIDIA GPU, so the PTX runs on the CPU device")
    if kind == "cuda" and target:
        output.warn("--target has no effect on a GPU: the plan is made for the card that runs it")
