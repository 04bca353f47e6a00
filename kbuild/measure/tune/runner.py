"""Where candidates are verified and timed, in the GPU's process.

The data, the reference and the timing buffers are made once for a search. A result is hashed on
the GPU, and is compared on the host only if those bits have not passed before.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbuild.base.errors import CheckFailed
from kbuild.base.worker import WorkerDied
from kbuild.device.program import Program, bind
from kbuild.device.protocol import DeviceLost, as_bytes
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.peers import BENCH_ROUNDS
from kbuild.measure.bench.stats import Timing
from kbuild.measure.bench.timing import TimingBuffers, TimingMethod, enter
from kbuild.measure.verify.check import Round
from kbuild.plan.plan import Plan, make_plan

if TYPE_CHECKING:
    from kbuild.device.cuda import CudaDevice

DROP_RATIO = 1.2  # a candidate this much slower than the best gets no more samples
_FIRST_SAMPLES, _SAMPLES = 2, 7


@dataclass(frozen=True)
class RunnerSetup:
    plan: Plan  # any candidate's: all have the same arguments
    method: TimingMethod
    fingerprint: Program


class _Stand:
    def __init__(self, device: CudaDevice, setting: RunnerSetup) -> None:
        self.device, self.scope, plan = device, ExitStack(), setting.plan
        self._rounds = [Round(plan, i, BENCH_ROUNDS, is_reused=True) for i in range(BENCH_ROUNDS)]
        self._arguments = [b for b in plan.buffers.values() if b.arg.role != "scratch"]
        self.rig = TimingBuffers(device, self.scope, plan, self._rounds[0].inputs, setting.method)
        self._hashes = device.allocate(self.scope, 8 * len(self._arguments))
        config, built = setting.fingerprint.plan.config, setting.fingerprint.built
        self._hashers = [
            bind(make_plan(config, {"n": b.nbytes}, plan.target), built) for b in self._arguments
        ]
        self._passed: set[tuple[int, str, int]] = set()
        self._originals = [self.rig.allocate(plan.inputs) for _ in self._rounds]
        self._upload()

    def _upload(self) -> None:
        for round_, addresses in zip(self._rounds, self._originals, strict=True):
            for b in self.rig.plan.inputs:
                data = as_bytes(round_.inputs[b.name], b.dtype.numpy, b.shape)
                self.device.upload(addresses[b.name], data)

    def _hash(self, addresses: dict[str, int]) -> dict[str, int]:
        names = [buffer.name for buffer in self._arguments]
        for index, (name, hasher) in enumerate(zip(names, self._hashers, strict=True)):
            self.device.enqueue(
                hasher, {"bytes": addresses[name], "hash": self._hashes + 8 * index}
            )
        hashes = self.device.download(self._hashes, 8 * len(names)).view("u8")
        return dict(zip(names, hashes.tolist(), strict=True))

    def verify(self, program: Program, time_limit: float) -> None:
        plan, device = program.plan, self.device
        try:
            with device.open(program) as session:
                for round_, originals in zip(self._rounds, self._originals, strict=True):
                    round_.poison(session, plan)
                    for b in plan.inputs:
                        device.copy(session.addresses[b.name], originals[b.name], b.nbytes)
                    with round_.explained(plan):
                        session.run(time_limit)
                        seen = {(round_.index, *x) for x in self._hash(session.addresses).items()}
                        round_.judge(session, plan, {name for _, name, _ in seen & self._passed})
                    self._passed |= seen
        except CheckFailed as failure:
            if not isinstance(failure, DeviceLost):
                self._upload()  # a stray write may have reached the originals
            raise

    def screen(self, program: Program, best_us: float) -> tuple[float, bool]:
        rig = self.rig
        with rig.visit():
            replay = enter(rig, program).capture(range(len(rig.sets)))
            samples = [rig.sample(replay, len(rig.sets)) for _ in range(_FIRST_SAMPLES)]
            if min(samples) > DROP_RATIO * best_us:
                # A busy host can only add to a sample, so one more must agree.
                samples.append(rig.sample(replay, len(rig.sets)))
                if min(samples) > DROP_RATIO * best_us:
                    return min(samples), True
            samples += [rig.sample(replay, len(rig.sets)) for _ in range(_SAMPLES - len(samples))]
        return statistics.median_low(samples[1:]), False


_STANDS: list[_Stand] = []  # at most one


def _set_up(device: CudaDevice, setting: RunnerSetup | None) -> None:
    while _STANDS:
        _STANDS.pop().scope.close()
    if setting:
        _STANDS.append(_Stand(device, setting))


def _try(device: CudaDevice, program: Program, best_us: float, limit: float) -> tuple[float, bool]:
    _STANDS[0].verify(program, limit)
    return _STANDS[0].screen(program, best_us)


def _verify(device: CudaDevice, program: Program, time_limit: float) -> None:
    _STANDS[0].verify(program, time_limit)


def _race(device: CudaDevice, programs: Sequence[Program]) -> list[Timing]:
    rig = _STANDS[0].rig
    with rig.visit():
        return rig.race([enter(rig, program) for program in programs])


class CandidateRunner:
    """The caller's side. After a fault the GPU's process is new, so the stand is set up again."""

    def __init__(self, remote: DeviceWorker, setting: RunnerSetup) -> None:
        self._remote, self._setting, self._is_up = remote, setting, False

    def set_up(self) -> None:
        if not self._is_up:
            self._remote.call(_set_up, self._setting)
            self._is_up = True

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around any call to the GPU, so that a fault in it is noticed."""
        try:
            yield
        except (DeviceLost, WorkerDied):
            self._is_up = False
            raise

    def try_out(self, program: Program, best_us: float, time_limit: float) -> tuple[float, bool]:
        """Verify, then time briefly. Gives the time, and whether it was dropped as slow."""
        self.set_up()
        with self.in_use():
            return self._remote.call(_try, program, best_us, time_limit)

    def verify(self, program: Program) -> None:
        self.set_up()
        with self.in_use():
            self._remote.call(_verify, program, self._setting.method.time_limit)

    def race(self, programs: Sequence[Program]) -> list[Timing]:
        self.set_up()
        with self.in_use():
            return self._remote.call(_race, programs)

    def take_down(self) -> None:
        if self._is_up:
            self._is_up = False
            self._remote.call(_set_up, None)
