"""Verify one program at its timed shape, then race it against its peers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.device.monitor import Clocks, ClockSampler
from kbuild.device.program import Program
from kbuild.device.protocol import Array, DeviceLost, TimingDevice
from kbuild.measure.bench.peers import BENCH_ROUNDS, Peer
from kbuild.measure.bench.stats import Timing
from kbuild.measure.bench.timing import (
    TimedOperation,
    TimingBuffers,
    TimingMethod,
    program_operation,
)
from kbuild.measure.verify.check import check, first_inputs
from kbuild.plan.plan import Buffer, Plan

_AGREEMENT = 0.02  # of the norm: a peer may round differently, but must compute the same thing


@dataclass(frozen=True)
class PeerTiming:
    name: str
    timing: Timing | None = None
    error: KbuildError | None = None


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    peers: tuple[PeerTiming, ...]
    sets: int
    clocks: Clocks | None


def measure(
    device: TimingDevice, program: Program, peers: Sequence[Peer], method: TimingMethod
) -> Measurement:
    if not program.launches:
        raise CannotRun("this case launches nothing, so there is nothing to time")
    check(device, program, method.time_limit, BENCH_ROUNDS)
    plan = program.plan
    ready: dict[int, TimedOperation] = {}
    errors: dict[int, KbuildError] = {}
    with device.scope() as scope:
        buffers = TimingBuffers(device, scope, plan, first_inputs(plan), method)
        own = program_operation(buffers, program)
        verified = own.results()
        for index, peer in enumerate(peers):
            try:
                operation = peer.prepare(buffers)
                _check_agreement(plan, operation.results(), verified)
                ready[index] = operation
            except DeviceLost as lost:
                raise DeviceLost(f"the peer `{peer.name}` failed: {lost.message}") from None
            except KbuildError as error:
                errors[index] = error
        clocks = ClockSampler(device.clocks)
        timing, *others = buffers.race([own, *ready.values()], clocks.sample)
    timings = dict(zip(ready, others, strict=True))
    results = (PeerTiming(peer.name, timings.get(i), errors.get(i)) for i, peer in enumerate(peers))
    return Measurement(timing, tuple(results), len(buffers.sets), clocks.summary())


def _check_agreement(plan: Plan, theirs: list[Array], ours: list[Array]) -> None:
    if len(theirs) != len(ours):
        message = f"it gives {len(theirs)} result(s), and the recipe has {len(ours)} output(s)"
        raise CheckFailed(message)
    for buffer, other, own in zip(plan.outputs, theirs, ours, strict=True):
        if other.size != own.size:
            shape = list(other.shape)
            raise CheckFailed(f"its result has the shape {shape}, and `{buffer.name}` is {buffer}")
        if not _agrees(buffer, other.reshape(-1), own.reshape(-1)):
            raise CheckFailed(f"its result differs from the verified `{buffer.name}`")


def _agrees(buffer: Buffer, other: Array, own: Array) -> bool:
    if buffer.dtype.kind != "float":
        return np.array_equal(other, own)
    own = own.astype(np.float64)
    finite = np.isfinite(own)
    difference = other.astype(np.float64)[finite] - own[finite]
    return bool(np.linalg.norm(difference) <= _AGREEMENT * np.linalg.norm(own[finite]))
