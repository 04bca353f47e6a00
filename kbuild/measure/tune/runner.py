"""Verify and time the candidates of one search, in the GPU's process.

The data, the reference and the timing buffers are made once for a search. A result is hashed on
the GPU, and is compared on the host only if those bits have not passed before.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kbuild.base.errors import CheckFailed
from kbuild.device.buffers import allocate_set
from kbuild.device.guarded_session import open_session
from kbuild.device.program import Program, bind
from kbuild.device.protocol import Addresses, DeviceLost, TimingDevice
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.peers import BENCH_ROUNDS
from kbuild.measure.bench.stats import Timing
from kbuild.measure.bench.timing import TimingBuffers, TimingMethod, program_operation
from kbuild.measure.tune.worker_state import WorkerState
from kbuild.measure.verify.check import ROUNDS
from kbuild.measure.verify.forward import forward_plans
from kbuild.measure.verify.judge import Judge
from kbuild.measure.verify.reference_program import ReferenceProgram
from kbuild.measure.verify.round import Round
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan

DROP_RATIO = 1.2  # a candidate this much slower than the best gets no more samples
_FIRST_SAMPLES = 2
_SAMPLES = 7
_HASH_BYTES = 8


@dataclass(frozen=True)
class RunnerSetup:
    plan: Plan  # any candidate's, since all have the same arguments
    method: TimingMethod
    fingerprint: Program  # the kernel that hashes a buffer
    references: Sequence[ReferenceProgram] = ()  # those that are recipes


class BriefTiming(NamedTuple):
    us: float
    is_dropped: bool  # it was so slow that it got only the first few samples


class _SearchState:
    """What the GPU's process keeps from one candidate to the next."""

    def __init__(self, device: TimingDevice, setup: RunnerSetup) -> None:
        plan = setup.plan
        self.scope = ExitStack()
        self._device = device
        forward = next(iter(forward_plans(plan)), None)
        self._rounds = [
            Round(plan, forward, kind, index, BENCH_ROUNDS, is_reused=True)
            for index, kind in enumerate(ROUNDS[:BENCH_ROUNDS])
        ]
        for round_ in self._rounds:
            round_.expected.add_reference_kernels(
                plan, setup.references, device, setup.method.time_limit
            )
            round_.expected.require_values()
        self._timing = TimingBuffers(device, self.scope, plan, self._rounds[0].inputs, setup.method)
        self._hashes = device.allocate(self.scope, _HASH_BYTES * len(plan.arguments))
        self._hashers = {}
        for buffer in plan.arguments:
            hashing = make_plan(setup.fingerprint.plan.config, {"n": buffer.nbytes}, plan.target)
            program = bind(hashing, setup.fingerprint.built)
            self._hashers[buffer.name] = device.load(self.scope, program)
        self._passed: set[tuple[int, str, int]] = set()  # a round, a buffer, and its hash
        self._originals = [allocate_set(device, self.scope, plan.inputs) for _ in self._rounds]
        self._upload_inputs()

    def close(self) -> None:
        self.scope.close()

    def _upload_inputs(self) -> None:
        for round_, originals in zip(self._rounds, self._originals, strict=True):
            originals.write_all(round_.inputs, round_.kind.poison)

    def _hash(self, addresses: Addresses) -> dict[str, int]:
        for index, (name, hasher) in enumerate(self._hashers.items()):
            hasher.enqueue({"bytes": addresses[name], "hash": self._hashes + _HASH_BYTES * index})
        hashes = self._device.download(self._hashes, _HASH_BYTES * len(self._hashers))
        return dict(zip(self._hashers, hashes.view("uint64").tolist(), strict=True))

    def verify(self, program: Program, time_limit: float) -> None:
        plan = program.plan
        try:
            with open_session(self._device, program) as session:
                for round_, originals in zip(self._rounds, self._originals, strict=True):
                    round_.poison(session, plan)
                    session.buffers.copy_from(originals, originals.buffers)
                    with round_.explained(plan):
                        session.run(time_limit)
                        hashes = self._hash(session.buffers.addresses)
                        seen = {(round_.index, name, value) for name, value in hashes.items()}
                        settled = {name for _, name, _ in seen & self._passed}
                        Judge(round_, session, program, time_limit).require_right(settled)
                    self._passed |= seen
        except CheckFailed as failure:
            if not isinstance(failure, DeviceLost):
                self._upload_inputs()  # a stray write may have reached the originals
            raise

    def try_out(self, program: Program, best_us: float, time_limit: float) -> BriefTiming:
        self.verify(program, time_limit)
        timing = self._timing
        calls = len(timing.sets)
        with timing.temporary_scope():
            replay = program_operation(timing, program).capture(range(calls))
            samples = [timing.sample(replay, calls) for _ in range(_FIRST_SAMPLES)]
            if min(samples) > DROP_RATIO * best_us:
                # A busy host can only add to a sample, so one more must agree.
                samples.append(timing.sample(replay, calls))
                if min(samples) > DROP_RATIO * best_us:
                    return BriefTiming(min(samples), is_dropped=True)
            samples += [timing.sample(replay, calls) for _ in range(_SAMPLES - len(samples))]
        return BriefTiming(statistics.median_low(samples[1:]), is_dropped=False)

    def time_in_turns(self, programs: Sequence[Program]) -> list[Timing]:
        timing = self._timing
        with timing.temporary_scope():
            return timing.time_in_turns(
                [program_operation(timing, program) for program in programs]
            )


class CandidateRunner(WorkerState[_SearchState]):
    """The caller's side of a search's state."""

    def __init__(self, worker: DeviceWorker, setup: RunnerSetup) -> None:
        super().__init__(worker, partial(_SearchState, setup=setup))
        self._time_limit = setup.method.time_limit

    def try_out(self, program: Program, best_us: float, time_limit: float) -> BriefTiming:
        """Verify a candidate, and then time it briefly."""
        return self.call(_SearchState.try_out, program, best_us, time_limit)

    def verify(self, program: Program) -> None:
        self.call(_SearchState.verify, program, self._time_limit)

    def time_in_turns(self, programs: Sequence[Program]) -> list[Timing]:
        return self.call(_SearchState.time_in_turns, programs)
