"""Verify one program at its timed shape, then time it in turns with its peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
from kbuild.measure.verify.data import in_pieces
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
    device: TimingDevice,
    program: Program,
    peers: Sequence[Peer],
    method: TimingMethod,
    verified_inputs: Callable[[Plan], Mapping[str, Array]] | None = None,
) -> Measurement:
    """`verified_inputs` gives the data to time, for a program that has been verified already."""
    if not program.launches:
        raise CannotRun("this case launches nothing, so there is nothing to time")
    if verified_inputs is None:
        check(device, program, method.time_limit, BENCH_ROUNDS)
    inputs_for = verified_inputs or first_inputs
    plan = program.plan
    ready: dict[int, TimedOperation] = {}
    errors: dict[int, KbuildError] = {}
    with device.scope() as scope:
        buffers = TimingBuffers(device, scope, plan, inputs_for(plan), method)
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
        timing, *others = buffers.time_in_turns([own, *ready.values()], clocks.sample)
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
    squares = {-1: (0.0, 0.0)}  # for each piece, of the difference and of our result

    def add_up(part: slice) -> None:
        ours = own[part].astype(np.float64)
        with np.errstate(all="ignore"):
            difference = other[part].astype(np.float64) - ours
            finite = np.isfinite(ours)
            if not finite.all():
                difference, ours = difference[finite], ours[finite]
            squares[part.start] = (np.square(difference).sum(), np.square(ours).sum())

    in_pieces(own.size, add_up)
    error, size = np.sqrt(np.sum(list(squares.values()), axis=0))
    return bool(error <= _AGREEMENT * size)
