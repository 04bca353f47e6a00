"""Verify one program at its timed shape, then race it against its peers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.device.monitor import Clocks, ClockSampler
from kbuild.device.program import Program
from kbuild.device.protocol import Array, DeviceLost
from kbuild.measure.bench.peers import BENCH_ROUNDS, Peer
from kbuild.measure.bench.stats import Timing
from kbuild.measure.bench.timing import TimedOperation, TimingBuffers, TimingMethod, enter
from kbuild.measure.verify.check import ROUNDS, check
from kbuild.measure.verify.data import make_inputs
from kbuild.plan.plan import Plan

if TYPE_CHECKING:
    from kbuild.device.cuda import CudaDevice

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
    device: CudaDevice, program: Program, rivals: Sequence[Peer], method: TimingMethod
) -> Measurement:
    if not program.calls:
        raise CannotRun("this case launches nothing, so there is nothing to time")
    check(device, program, method.time_limit, BENCH_ROUNDS)
    plan = program.plan
    with device.scope() as scope:
        rig = TimingBuffers(device, scope, plan, make_inputs(plan, 0, ROUNDS[0][0]), method)
        own = enter(rig, program)
        verified = own.results()
        entered: dict[int, TimedOperation] = {}
        errors: dict[int, KbuildError] = {}
        for index, rival in enumerate(rivals):
            try:
                contender = rival.enter(rig)
                _check_agreement(plan, contender.results(), verified)
                entered[index] = contender
            except DeviceLost as lost:
                raise DeviceLost(f"the peer `{rival.name}` failed: {lost.message}") from None
            except KbuildError as error:
                errors[index] = error
        watch = ClockSampler(device.monitor.read)
        timing, *others = rig.race([own, *entered.values()], watch.look)
    timings = dict(zip(entered, others, strict=True))
    peers = (PeerTiming(r.name, timings.get(i), errors.get(i)) for i, r in enumerate(rivals))
    return Measurement(timing, tuple(peers), len(rig.sets), watch.summary())


def _check_agreement(plan: Plan, theirs: list[Array], ours: list[Array]) -> None:
    if len(theirs) != len(ours):
        raise CheckFailed(
            f"it gives {len(theirs)} result(s), and the recipe has {len(ours)} output(s)"
        )
    for buffer, other, own in zip(plan.outputs, theirs, ours, strict=True):
        if other.size != own.size:
            raise CheckFailed(
                f"its result has the shape {list(other.shape)}, and `{buffer.name}` is {buffer}"
            )
        other, own = other.reshape(-1), own.reshape(-1)
        if buffer.dtype.kind == "float":
            other, own = other.astype(np.float64), own.astype(np.float64)
            finite = np.isfinite(own)
            agrees = np.linalg.norm(other[finite] - own[finite]) <= _AGREEMENT * np.linalg.norm(
                own[finite]
            )
        else:
            agrees = np.bool_(np.array_equal(other, own))
        if not agrees:
            raise CheckFailed(f"its result differs from the verified `{buffer.name}`")
