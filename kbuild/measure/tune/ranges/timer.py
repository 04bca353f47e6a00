"""Time all the candidates at one shape, in the GPU's process.

As in `bench`, a sample is one replay of a CUDA graph after a flush of the L2 cache, and each call
in the graph has buffers of its own. But the graph is short, and most candidates get one round.
"""

from __future__ import annotations

import io
import math
import pickle
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from kbuild.base.errors import CannotRun
from kbuild.build.results import Build
from kbuild.device.program import Program
from kbuild.device.protocol import DeviceLost, LoadedProgram, TimingDevice
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.timing import load_l2_flush
from kbuild.measure.tune.ranges.arena import Arena, ArgumentSets, Scratch
from kbuild.measure.tune.worker_state import WorkerState

_MOST_CALLS = 24  # in one graph
_REPLAY_US = 300  # The fastest candidate's graph makes enough calls to last this long.
_LONG_REPLAY_US = 2000  # Beside this, the extra cost of a graph's first replay is nothing.
# Each round after the first is for the candidates within this factor of the best.
_LATER_ROUNDS = (1.3, 1.12, 1.06)
_LEAST_FOR_DRIFT = 3  # candidates in a round, from which the drift of the clocks is worked out
# Once some candidate has a time, the next counts as hung after this multiple of the best replay.
_HANG_RATIO = 300
_LEAST_TIME_LIMIT_S = 3.0


class ShapeTime(NamedTuple):
    us: float
    rounds: int


@dataclass(frozen=True)
class Request:
    programs: Mapping[int, Program]  # by candidate, with the likely fastest first
    time_limit: float  # for one replay
    seconds: float  # No sample starts after this long.
    seed: str


Times = dict[int, ShapeTime]  # by candidate


class TimingFailure(NamedTuple):
    error: DeviceLost | CannotRun
    candidate: int | None  # the one that was on the GPU, if one was and that is known


class _Timer:
    """What the GPU's process keeps from one shape to the next."""

    def __init__(self, device: TimingDevice, flush: Program, shared: Sequence[object]) -> None:
        self.device = device
        self.shared = shared
        self.arena = Arena(device)
        self.scope = ExitStack()
        self.scope.callback(self.arena.release)
        self.warmed: set[tuple[int, str]] = set()  # each candidate's kernels that have run
        self._modules: dict[int, LoadedProgram] = {}
        with device.scope():  # which reports the driver's errors
            self.flush_l2 = load_l2_flush(device, self.scope, flush)

    def close(self) -> None:
        with self.device.scope():
            self.scope.close()

    def loaded(self, candidate: int, program: Program) -> LoadedProgram:
        if candidate not in self._modules:
            self._modules[candidate] = self.device.load(self.scope, program)
        return self._modules[candidate].for_other_case(program)


class _OutOfTime(Exception):
    pass


class _Turns:
    """The timing of one shape."""

    def __init__(self, timer: _Timer, request: Request) -> None:
        self._timer = timer
        self._device = timer.device
        self._request = request
        self._deadline = time.monotonic() + request.seconds
        self._random = random.Random(request.seed)
        self._time_limit = request.time_limit
        self._calls = 1
        self._graphs: dict[int, Callable[[], None]] = {}
        self._sets = ArgumentSets([], [])
        self._scratch: Mapping[int, Scratch] = {}
        self.running: int | None = None

    def run(self, scope: ExitStack) -> Times:
        plans = {number: program.plan for number, program in self._request.programs.items()}
        arena = self._timer.arena
        self._sets = arena.place_arguments(next(iter(plans.values())), _MOST_CALLS)
        self._scratch = arena.place_scratch(plans)
        self._device.wait(self._time_limit)
        order = list(self._scratch)
        try:
            self._calls = _calls_for(self._first_sample(scope, order[0]))
            first = self._first_round(scope, order)
            if (calls := _calls_for(min(first.values()))) >= 3 * self._calls:
                self._calls = calls  # The first candidate was far from the fastest.
                first = self._first_round(scope, order)
        except _OutOfTime:
            return {}
        rounds = [first]
        for within in _LATER_ROUNDS:
            times = _combined(rounds)
            best = min(each.us for each in times.values())
            near = [number for number, each in times.items() if each.us <= within * best]
            if len(near) == 1 and len(rounds) > 1:
                break
            try:
                rounds.append({number: self._sample(number) for number in self._shuffled(near)})
            except _OutOfTime:
                break
        return _combined(rounds)

    def _shuffled(self, candidates: Sequence[int]) -> list[int]:
        """Clocks fall as the card nears its power limit, so no candidate may always be early."""
        return self._random.sample(candidates, len(candidates))

    def _first_round(self, scope: ExitStack, candidates: Sequence[int]) -> dict[int, float]:
        return {number: self._first_sample(scope, number) for number in self._shuffled(candidates)}

    def _first_sample(self, scope: ExitStack, candidate: int) -> float:
        self.running = candidate
        program = self._request.programs[candidate]
        loaded = self._timer.loaded(candidate, program)
        sets, scratch = self._sets.addresses, self._scratch[candidate].addresses

        def enqueue_all() -> None:
            for call in range(self._calls):
                loaded.enqueue({**scratch, **sets[call % len(sets)]})

        self._graphs[candidate] = self._device.capture(scope, enqueue_all)
        kernels = {(candidate, launch.function.symbol) for launch in program.launches}
        us = self._sample(candidate)
        if us * self._calls < _LONG_REPLAY_US or not kernels <= self._timer.warmed:
            us = min(us, self._sample(candidate))
        self._timer.warmed |= kernels
        hung_after = max(_LEAST_TIME_LIMIT_S, _HANG_RATIO * us * self._calls / 1e6)
        self._time_limit = min(self._time_limit, hung_after)
        return us

    def _sample(self, candidate: int) -> float:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        self.running = candidate
        device, scratch = self._device, self._scratch[candidate]
        for copy in self._sets.restores:
            device.copy(*copy)
        if scratch.clean_bytes:  # Another candidate has had this memory.
            device.fill(scratch.clean_address, scratch.clean_bytes, 0)
        self._timer.flush_l2()  # which also keeps the GPU busy while the host queues the graph
        return max(device.time_us(self._graphs[candidate], self._time_limit), 1e-3) / self._calls


def _calls_for(us: float) -> int:
    return min(_MOST_CALLS, math.ceil(_REPLAY_US / us))


def _combined(rounds: Sequence[Mapping[int, float]]) -> Times:
    """Return each candidate's median, once the drift of the clocks between rounds is taken out."""
    first = rounds[0]
    drifts = [
        statistics.median(us / first[number] for number, us in each.items())
        if len(each) >= _LEAST_FOR_DRIFT
        else None
        for each in rounds
    ]
    levels = [1.0]
    for drift in drifts[1:]:
        levels.append(drift or levels[-1])
    usual = statistics.median(levels)
    times = {}
    for number in first:
        own = [
            each[number] / level
            for each, level in zip(rounds, levels, strict=True)
            if number in each
        ]
        times[number] = ShapeTime(usual * statistics.median(own), len(own))
    return times


class _Unpickler(pickle.Unpickler):
    shared: Sequence[object]

    def persistent_load(self, position: Any) -> object:
        return self.shared[position]


def _time_shape(timer: _Timer, pickled: bytes) -> Times | TimingFailure:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.shared = timer.shared
    turns = _Turns(timer, unpickler.load())
    try:
        with timer.device.scope() as scope:
            return turns.run(scope)
    except (DeviceLost, CannotRun) as error:
        return TimingFailure(error, turns.running)


class _Pickler(pickle.Pickler):
    positions: Mapping[int, int]

    def persistent_id(self, value: object) -> int | None:
        return self.positions.get(id(value))


class ShapeTimer(WorkerState[_Timer]):
    """The caller's side of the timer.

    A program refers to its configuration and its artifact, which are large and the same at every
    shape. So those are sent once, and a request refers to them by their positions.
    """

    def __init__(self, worker: DeviceWorker, flush: Program, builds: Sequence[Build]) -> None:
        shared: list[object] = []
        for build in builds:
            config, built = build.config, build.need()
            shared += (config, built, built.artifact.cubin, built.artifact.ptx_bytes)
            shared += config.recipe.buffers.values()
            shared += (spec for _, spec in config.launches)
        self._positions = {id(each): position for position, each in enumerate(shared)}
        super().__init__(worker, partial(_Timer, flush=flush, shared=shared))

    def pickled(self, request: Request) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.positions = self._positions
        pickler.dump(request)
        return file.getvalue()

    def time(self, pickled: bytes) -> Times | TimingFailure:
        """Return each candidate's time, or nothing if time ran out before all of them had one."""
        try:
            outcome = self.call(_time_shape, pickled)
        except (DeviceLost, CannotRun) as error:
            return TimingFailure(error, None)
        if isinstance(outcome, TimingFailure) and isinstance(outcome.error, DeviceLost):
            self.end_process()
        return outcome
