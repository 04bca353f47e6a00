"""Run a scenario on the GPU. This happens in the device's worker process."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbuild.base.errors import CannotRun, UsageError
from kbuild.build.toolchain.patches import RECORD_WORDS
from kbuild.device.protocol import as_bytes
from kbuild.hardware.occupancy import occupancy
from kbuild.measure.colocate.predict import LaunchId, Prediction
from kbuild.measure.colocate.timeline import TracedLaunch, observe_sharing
from kbuild.measure.colocate.workload import Workload
from kbuild.measure.verify.data import DISTRIBUTIONS, make_inputs, source_of

if TYPE_CHECKING:
    from kbuild.device.cuda import CudaDevice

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


def check_traceable(tenants: Sequence[Workload]) -> None:
    blocks = sum(
        t.run.repeats * math.prod(s.grid) for t in tenants for s in t.program.plan.launches
    )
    if blocks > MOST_BLOCKS:
        message = f"this launches {blocks} blocks, and a trace holds up to {MOST_BLOCKS}"
        raise CannotRun(message, hint="use fewer repeats, or a smaller case")
    for buffer in (buffer for tenant in tenants for buffer in tenant.program.plan.inputs):
        if buffer.data and source_of(buffer, "normal") not in DISTRIBUTIONS:
            message = f"the data of `{buffer.name}` is Python, which this command does not run"
            hint = f"name a distribution, as in --set {buffer.name}=zeros"
            raise UsageError(message, buffer.data.source.where, hint)


class _Stage:
    """The tenants' buffers and streams."""

    def __init__(
        self, device: CudaDevice, scope: ExitStack, tenants: Sequence[Workload], time_limit: float
    ) -> None:
        from kbuild.device.streams import Streams

        self._device, self._scope, self._tenants, self._limit = device, scope, tenants, time_limit
        self._streams = Streams(device, scope, {t.run.stream: t.run.priority for t in tenants})
        self._addresses = [self._buffers(tenant) for tenant in tenants]
        self._records: list[tuple[str, str, int, int, int]] = []
        for index, tenant in enumerate(tenants):  # the first launches load the modules
            records = self._reserve(index, 1)[0]
            device.wait(time_limit)
            self._enqueue(index, ())
            self._enqueue(index, records)
            device.wait(time_limit, self._streams.handle(tenant.run.stream))

    def _buffers(self, tenant: Workload) -> dict[str, int]:
        plan, device, addresses = tenant.program.plan, self._device, {}
        inputs = make_inputs(plan, 0, "normal")
        for name, buffer in plan.buffers.items():
            start = device.allocate(self._scope, buffer.offset_bytes + buffer.nbytes)
            addresses[name] = start + buffer.offset_bytes
            device.fill(addresses[name], buffer.nbytes, 0)
            if name in inputs:
                data = as_bytes(inputs[name], buffer.dtype.numpy, buffer.shape)
                device.upload(addresses[name], data)
        return addresses

    def _reserve(self, index: int, repeats: int) -> list[list[int]]:
        """For each repeat, where each of its launches is to leave its records."""
        tenant = self._tenants[index]
        calls = tenant.program.calls
        sizes = [_RECORD_BYTES * math.prod(call.step.grid) for call in calls]
        at = self._device.allocate(self._scope, repeats * sum(sizes))
        self._device.fill(at, repeats * sum(sizes), 0)
        places: list[list[int]] = [[] for _ in range(repeats)]
        for repeat, own in enumerate(places):
            for call, size in zip(calls, sizes, strict=True):
                self._records.append((tenant.name, call.kernel.name, repeat, at, size))
                own.append(at)
                at += size
        return places

    def _enqueue(self, index: int, records: Sequence[int], calls: slice = slice(None)) -> None:
        tenant = self._tenants[index]
        program = tenant.traced if records else tenant.program
        assert program
        stream = self._streams.handle(tenant.run.stream)
        self._device.enqueue(program, self._addresses[index], stream, records, calls)

    def play(self, indices: Sequence[int], is_traced: bool = False) -> Times:
        """Queue these runs behind gates, then open those in order."""
        self._records = []
        counts = {index: self._tenants[index].run.repeats for index in indices}
        records: dict[int, list[list[int]]] = {
            i: self._reserve(i, n) if is_traced else [[]] * n for i, n in counts.items()
        }
        self._device.wait(self._limit)
        queues: dict[str, list[int]] = {}
        for index in indices:
            queues.setdefault(self._tenants[index].run.stream, []).append(index)
        marks: dict[int, list[object]] = {}

        def feed(stream: str) -> Iterator[int]:
            for index in queues[stream]:
                marks[index] = [self._streams.mark(stream)]
                for places in records[index]:
                    self._enqueue(index, places)
                    yield len(self._tenants[index].program.calls)
                marks[index].append(self._streams.mark(stream))

        self._streams.release({stream: feed(stream) for stream in queues}, self._limit)
        spans = [
            [self._streams.between(marks[indices[0]][0], m) for m in marks[i]] for i in indices
        ]
        total = max(end for _, end in spans) - min(start for start, _ in spans)
        return Times([end - start for start, end in spans], total)

    def time(self, indices: Sequence[int], is_traced: bool = False) -> Times:
        """The playing whose total is the median."""
        played = [self.play(indices, is_traced=is_traced) for _ in range(_TIMINGS)]
        middle = statistics.median_low(times.total for times in played)
        return next(times for times in played if times.total == middle)

    def launches(self) -> list[TracedLaunch]:
        """Of the last playing."""
        return [
            TracedLaunch.of(run, kernel, repeat, self._device.download(at, size))
            for run, kernel, repeat, at, size in self._records
        ]

    def probe(self, first: LaunchId, second: LaunchId) -> bool | None:
        """Launch one kernel, and the other just after it."""
        self._records = []
        places = {party: self._reserve(party.tenant, 1)[0] for party in (first, second)}
        self._device.wait(self._limit)
        streams = {party: self._tenants[party.tenant].run.stream for party in places}

        def feed(party: LaunchId, calls: slice) -> Iterator[int]:
            self._enqueue(party.tenant, places[party], calls)
            yield 1

        # The rest of each plan runs too, before and after, since its scratch may count on that.
        for part in (
            {party: slice(party.call) for party in places},
            {party: slice(party.call, party.call + 1) for party in places},
            {party: slice(party.call + 1, None) for party in places},
        ):
            self._streams.release({streams[p]: feed(p, part[p]) for p in part}, self._limit)
        traced = self.launches()
        one, other = traced[first.call], traced[len(places[first]) + second.call]
        target = self._device.target
        demand = self._tenants[second.tenant].program.calls[second.call].demand
        return observe_sharing(one, other, target.sms, occupancy(demand, target).blocks)


def observe(
    device: CudaDevice,
    tenants: Sequence[Workload],
    predictions: Sequence[Prediction] | None,
    time_limit: float,
) -> Observed:
    """Time and trace the scenario. With `predictions`, also time each run alone, and test those."""
    everyone = range(len(tenants))
    with device.scope() as scope:
        stage = _Stage(device, scope, tenants, time_limit)
        alone = [] if predictions is None else [stage.time([index]).total for index in everyone]
        together, traced = stage.time(everyone), stage.time(everyone, is_traced=True)
        launches = stage.launches()
        shared = [stage.probe(each.first, each.second) for each in predictions or ()]
    return Observed(together, traced, launches, alone, shared)
