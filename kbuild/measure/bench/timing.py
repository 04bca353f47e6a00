"""The timing method, the same for a recipe and for each of its peers.

One CUDA graph calls the operation once for each set of buffers, in several passes if one pass is
short. The sets together exceed four times the L2 cache, and L2 is flushed before each replay,
so every read is cold. A sample is one replay's device time over its number of calls.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kbuild.device.buffers import allocate_set, allocate_sets
from kbuild.device.program import Program
from kbuild.device.protocol import Addresses, Array, TimingDevice
from kbuild.measure.bench.stats import LEAST_SAMPLES, Timing, is_settled
from kbuild.plan.plan import Plan

L2_MULTIPLE = 4
_MOST_CALLS = 512  # in one graph
_REPLAY_US = 2000  # a graph makes enough passes to last this long

Replay = Callable[[], None]


@dataclass(frozen=True)
class TimingMethod:
    flush: Program  # reads enough memory to replace all of L2
    warm: bool = False
    max_seconds: float = 3.0  # sampling stops here even if the noise is still above its goal
    time_limit: float = 30.0  # for one replay


class TimedOperation(Protocol):
    """A recipe or one of its peers, ready to run on the timing buffers."""

    def results(self) -> list[Array]:
        """Return the outputs of one call on the first set."""

    def capture(self, sets: Sequence[int]) -> Replay:
        """Return what replays a graph that makes one call for each of these sets."""


class _Graph(NamedTuple):
    replay: Replay
    calls: int


def load_l2_flush(device: TimingDevice, scope: ExitStack, flush: Program) -> Callable[[], None]:
    """Return a function that flushes the L2 cache, by reading a buffer that is larger than it."""
    loaded = device.load(scope, flush)
    buffers = allocate_set(device, scope, list(flush.plan.buffers.values()))
    return lambda: loaded.enqueue(buffers.addresses)


def repeat_bytes(device: TimingDevice, address: int, period: int, nbytes: int) -> None:
    """Fill `nbytes` of the GPU's memory with copies of their first `period` bytes."""
    while 0 < period < nbytes:
        device.copy(address + period, address, min(period, nbytes - period))
        period *= 2


class TimingBuffers:
    """Rotating sets of a plan's arguments on the GPU, and the timing of operations on them."""

    def __init__(
        self,
        device: TimingDevice,
        scope: ExitStack,
        plan: Plan,
        inputs: Mapping[str, Array],
        method: TimingMethod,
    ) -> None:
        self.device = device
        self.scope = scope
        self.plan = plan
        self.method = method
        set_bytes = max(1, sum(buffer.nbytes for buffer in plan.arguments))
        used_bytes = max(1, sum(buffer.used_bytes for buffer in plan.arguments))
        needed = L2_MULTIPLE * device.target.l2_bytes // used_bytes + 1
        if 4 * set_bytes < device.free_bytes():
            needed = max(needed, 2)
        count = 1 if method.warm else min(needed, _MOST_CALLS)
        if used_bytes < set_bytes:  # gaps take memory, and do nothing to flush the cache
            count = max(1, min(count, device.free_bytes() // (2 * set_bytes)))
        # If the sets are too few to flush each other, only the first pass after a flush is cold.
        self._most_passes = _MOST_CALLS // count if method.warm or count == needed else 1

        self.sets = allocate_sets(device, scope, plan.arguments, count)
        self.sets[0].write_all(inputs)
        for other in self.sets[1:]:
            other.copy_from(self.sets[0], inputs)
        changed = [b for b in plan.arguments if b.arg.role == "inout" and b.name in inputs]
        self._originals = allocate_set(device, scope, changed)
        self._originals.copy_from(self.sets[0], self._originals.buffers)
        self._flush_l2 = load_l2_flush(device, scope, method.flush)

    @contextmanager
    def temporary_scope(self) -> Iterator[None]:
        """Whatever operations load, allocate and capture within this is freed at its end."""
        lasting = self.scope
        try:
            with self.device.scope() as self.scope:
                yield
        finally:
            self.scope = lasting

    def restore(self) -> None:
        """Undo what earlier calls did to `inout` buffers."""
        for each in self.sets:
            each.copy_from(self._originals, self._originals.buffers)

    def sample(self, replay: Replay, calls: int) -> float:
        self.restore()
        # Either way the GPU is busy while the host queues the graph, so that wait is not timed.
        if self.method.warm:
            replay()
        else:
            self._flush_l2()
        return self.device.time_us(replay, self.method.time_limit) / calls

    def _graph_of(self, operation: TimedOperation) -> _Graph:
        """Capture as many passes over the sets as make one replay long enough, and warm it up."""
        one_pass = list(range(len(self.sets)))
        replay = operation.capture(one_pass)
        pass_us = min(self.sample(replay, 1) for _ in range(2))
        passes = min(self._most_passes, math.ceil(_REPLAY_US / max(pass_us, 1.0)))
        if passes > 1:
            replay = operation.capture(one_pass * passes)
        graph = _Graph(replay, len(one_pass) * passes)
        self.sample(*graph)
        return graph

    def time_in_turns(
        self, operations: Sequence[TimedOperation], each_turn: Callable[[], None] = lambda: None
    ) -> list[Timing]:
        """Time the operations in turns, until the noise of each is small."""
        graphs = [self._graph_of(operation) for operation in operations]
        samples: list[list[float]] = [[] for _ in graphs]
        deadline = time.monotonic() + self.method.max_seconds
        while not all(map(is_settled, samples)):
            turn = len(samples[0])
            if turn >= LEAST_SAMPLES and time.monotonic() > deadline:
                break
            for step in range(len(graphs)):
                index = (turn + step) % len(graphs)  # so that none is always first
                samples[index].append(self.sample(*graphs[index]))
            each_turn()
        return [Timing.of(series) for series in samples]


@dataclass(frozen=True)
class StreamOperation:
    """An operation that puts its work on the device's stream, given a set's addresses."""

    buffers: TimingBuffers
    enqueue: Callable[[Addresses], None]

    def results(self) -> list[Array]:
        buffers = self.buffers
        first = buffers.sets[0]
        outputs = [buffer.name for buffer in buffers.plan.outputs]
        first.fill(outputs, 0xFF)
        buffers.restore()
        self.enqueue(first.addresses)
        buffers.device.wait(buffers.method.time_limit)
        return [first.read(name) for name in outputs]

    def capture(self, sets: Sequence[int]) -> Replay:
        def enqueue_all() -> None:
            for index in sets:
                self.enqueue(self.buffers.sets[index].addresses)

        return self.buffers.device.capture(self.buffers.scope, enqueue_all)


def program_operation(buffers: TimingBuffers, program: Program) -> TimedOperation:
    """Return `program` on the timing buffers, matched to its inputs and outputs by position."""
    own, shared = program.plan, buffers.plan
    pairs = zip((*own.inputs, *own.outputs), (*shared.inputs, *shared.outputs), strict=True)
    shared_names = {mine.name: theirs.name for mine, theirs in pairs}
    scratch = allocate_set(buffers.device, buffers.scope, own.scratch)
    loaded = buffers.device.load(buffers.scope, program)

    def enqueue(addresses: Addresses) -> None:
        arguments = {name: addresses[shared_name] for name, shared_name in shared_names.items()}
        loaded.enqueue({**scratch.addresses, **arguments})

    return StreamOperation(buffers, enqueue)
