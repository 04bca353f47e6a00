"""Run a scenario on the GPU. This happens in the device's own process."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.base.errors import CannotRun, UsageError
from kbuild.build.toolchain.patches import RECORD_WORDS
from kbuild.device.buffers import allocate_set
from kbuild.device.protocol import ALL_LAUNCHES, TimingDevice
from kbuild.hardware.occupancy import launch_occupancy
from kbuild.measure.colocate.predict import LaunchId, Prediction
from kbuild.measure.colocate.timeline import TracedLaunch, observe_sharing
from kbuild.measure.colocate.workload import Workload
from kbuild.measure.verify.check import first_inputs
from kbuild.measure.verify.data import DISTRIBUTIONS, USUAL_DATA, source_of

MOST_BLOCKS = 5_000_000
_RECORD_BYTES = 8 * RECORD_WORDS
_TIMINGS = 3


@dataclass(frozen=True)
class Times:
    """In microseconds."""

    each: list[float]  # from a run's turn on its stream to the end of its last launch
    total: float


@dataclass(frozen=True)
class Observed:
    together: Times
    traced: Times
    launches: list[TracedLaunch]
    alone: list[float]
    shared: list[bool | None]  # for each prediction


def check_traceable(workloads: Sequence[Workload]) -> None:
    blocks = sum(
        workload.run.repeats * math.prod(launch.grid)
        for workload in workloads
        for launch in workload.program.launches
    )
    if blocks > MOST_BLOCKS:
        message = f"this launches {blocks} blocks, and a trace holds up to {MOST_BLOCKS}"
        raise CannotRun(message, hint="use fewer repeats, or a smaller case")
    for buffer in (buffer for workload in workloads for buffer in workload.program.plan.inputs):
        if buffer.data and source_of(buffer, USUAL_DATA) not in DISTRIBUTIONS:
            message = f"the data of `{buffer.name}` is Python, which this command does not run"
            hint = f"name a distribution, as in --set {buffer.name}=zeros"
            raise UsageError(message, buffer.data.source.where, hint)


class _TraceRecords(NamedTuple):
    """Where the blocks of one launch leave their records."""

    run: str
    kernel: str
    repeat: int
    address: int
    nbytes: int


class _LoadedWorkload:
    def __init__(self, device: TimingDevice, scope: ExitStack, workload: Workload) -> None:
        assert workload.traced
        plan = workload.program.plan
        self.run = workload.run
        self.launches = workload.program.launches
        self.buffers = allocate_set(device, scope, list(plan.buffers.values()))
        self.buffers.write_all(first_inputs(plan))
        self.plain = device.load(scope, workload.program)
        self.traced = device.load(scope, workload.traced)


class _ScenarioRunner:
    def __init__(
        self,
        device: TimingDevice,
        scope: ExitStack,
        workloads: Sequence[Workload],
        time_limit: float,
    ) -> None:
        self._device = device
        self._scope = scope
        self._time_limit = time_limit
        priorities = {workload.run.stream: workload.run.priority for workload in workloads}
        self._streams = device.gated_streams(scope, priorities)
        self._workloads = [_LoadedWorkload(device, scope, workload) for workload in workloads]
        self._records: list[_TraceRecords] = []
        for workload in self._workloads:  # the driver loads a kernel at its first launch
            (records,) = self._allocate_records(workload, repeats=1)
            device.wait(time_limit)
            self._enqueue(workload, ())
            self._enqueue(workload, records)
            device.wait(time_limit, self._streams.handle(workload.run.stream))

    def _allocate_records(self, workload: _LoadedWorkload, repeats: int) -> list[list[int]]:
        """Return, for each repeat, the address at which each launch is to leave its records."""
        sizes = [_RECORD_BYTES * math.prod(launch.grid) for launch in workload.launches]
        address = self._device.allocate(self._scope, repeats * sum(sizes))
        self._device.fill(address, repeats * sum(sizes), 0)
        addresses: list[list[int]] = [[] for _ in range(repeats)]
        for repeat, own in enumerate(addresses):
            for launch, size in zip(workload.launches, sizes, strict=True):
                names = workload.run.name, launch.function.name
                self._records.append(_TraceRecords(*names, repeat, address, size))
                own.append(address)
                address += size
        return addresses

    def _enqueue(
        self, workload: _LoadedWorkload, records: Sequence[int], launches: slice = ALL_LAUNCHES
    ) -> None:
        program = workload.traced if records else workload.plain
        stream = self._streams.handle(workload.run.stream)
        program.enqueue(workload.buffers.addresses, stream, launches, records)

    def _run_once(self, indices: Sequence[int], is_traced: bool) -> Times:
        """Queue these workloads behind their streams' gates, and then open the gates in order."""
        self._records = []
        workloads = [self._workloads[index] for index in indices]
        records: dict[_LoadedWorkload, list[list[int]]] = {}
        by_stream: dict[str, list[_LoadedWorkload]] = {}
        for workload in workloads:
            repeats = workload.run.repeats
            untraced: list[list[int]] = [[]] * repeats
            records[workload] = self._allocate_records(workload, repeats) if is_traced else untraced
            by_stream.setdefault(workload.run.stream, []).append(workload)
        self._device.wait(self._time_limit)
        starts: dict[_LoadedWorkload, int] = {}
        ends: dict[_LoadedWorkload, int] = {}

        def feed(stream: str) -> Iterator[int]:
            for workload in by_stream[stream]:
                starts[workload] = self._streams.record_event(stream)
                for addresses in records[workload]:
                    self._enqueue(workload, addresses)
                    yield len(workload.launches)
                ends[workload] = self._streams.record_event(stream)

        self._streams.release({stream: feed(stream) for stream in by_stream}, self._time_limit)
        origin = starts[workloads[0]]
        start_us = [self._streams.elapsed_us(origin, starts[each]) for each in workloads]
        end_us = [self._streams.elapsed_us(origin, ends[each]) for each in workloads]
        each_us = [end - start for start, end in zip(start_us, end_us, strict=True)]
        return Times(each_us, max(end_us) - min(start_us))

    def time(self, indices: Sequence[int], is_traced: bool = False) -> Times:
        """Run these workloads a few times, and return the times whose total is the median."""
        runs = [self._run_once(indices, is_traced) for _ in range(_TIMINGS)]
        middle = statistics.median_low(times.total for times in runs)
        return next(times for times in runs if times.total == middle)

    def traced_launches(self) -> list[TracedLaunch]:
        """Return what the blocks recorded in the last traced run."""
        return [
            TracedLaunch.of(
                each.run, each.kernel, each.repeat, self._device.download(each.address, each.nbytes)
            )
            for each in self._records
        ]

    def observe_pair(self, first: LaunchId, second: LaunchId) -> bool | None:
        """Launch one kernel and the other just after it, and return whether they shared an SM."""
        self._records = []
        workloads = {each: self._workloads[each.workload] for each in (first, second)}
        records = {each: self._allocate_records(workloads[each], 1)[0] for each in workloads}
        self._device.wait(self._time_limit)

        def feed(each: LaunchId, launches: slice) -> Iterator[int]:
            self._enqueue(workloads[each], records[each], launches)
            yield 1

        # The rest of each plan runs too, before and after, since its scratch may count on that.
        before = {each: slice(each.launch) for each in workloads}
        itself = {each: slice(each.launch, each.launch + 1) for each in workloads}
        after = {each: slice(each.launch + 1, None) for each in workloads}
        for part in (before, itself, after):
            feeds = {workloads[each].run.stream: feed(each, part[each]) for each in workloads}
            self._streams.release(feeds, self._time_limit)
        traced = self.traced_launches()
        one = traced[first.launch]
        other = traced[len(records[first]) + second.launch]
        target = self._device.target
        per_sm = launch_occupancy(workloads[second].launches[second.launch], target).blocks
        return observe_sharing(one, other, target.sms, per_sm)


def observe(
    device: TimingDevice,
    workloads: Sequence[Workload],
    predictions: Sequence[Prediction] | None,
    time_limit: float,
) -> Observed:
    """Time and trace the scenario. With `predictions`, also time each run alone, and test those."""
    everyone = range(len(workloads))
    with device.scope() as scope:
        runner = _ScenarioRunner(device, scope, workloads, time_limit)
        alone = [] if predictions is None else [runner.time([index]).total for index in everyone]
        together = runner.time(everyone)
        traced = runner.time(everyone, is_traced=True)
        launches = runner.traced_launches()
        shared = [runner.observe_pair(each.first, each.second) for each in predictions or ()]
    return Observed(together, traced, launches, alone, shared)
