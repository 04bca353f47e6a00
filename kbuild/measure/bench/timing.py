"""The timing method, the same for a recipe and for each of its peers.

One CUDA graph calls the operation once for each set of buffers, in several passes if one pass is
short. The sets together exceed four times the L2 cache, and the cache is swept before each replay,
so every read is cold. A sample is one replay's device time over its number of calls.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kbuild.device.program import Program
from kbuild.device.protocol import Array, as_bytes
from kbuild.measure.bench.stats import LEAST_SAMPLES, Timing, is_settled
from kbuild.plan.plan import Buffer, Plan
from kbuild.runtime.rounding import round_up

if TYPE_CHECKING:
    from kbuild.device.cuda import CudaDevice

L2_MULTIPLE = 4
_MOST_CALLS = 512
_REPLAY_US = 2000
_SET_ALIGNMENT = 512

Addresses = Mapping[str, int]
Replay = Callable[[], None]


@dataclass(frozen=True)
class TimingMethod:
    sweep: Program  # reads enough memory to replace all of L2
    warm: bool = False
    max_seconds: float = 3.0  # sampling stops here even if the noise is still above its goal
    time_limit: float = 30.0  # for one replay


class TimedOperation(Protocol):
    def results(self) -> list[Array]:
        """The outputs of one call on the first set."""

    def capture(self, sets: Sequence[int]) -> Replay:
        """A graph that makes one call for each of these sets."""


class TimingBuffers:
    """Rotating sets of a plan's arguments on the GPU."""

    def __init__(
        self,
        device: CudaDevice,
        scope: ExitStack,
        plan: Plan,
        inputs: Mapping[str, Array],
        method: TimingMethod,
    ) -> None:
        self.device, self.scope, self.plan, self.method = device, scope, plan, method
        arguments = [b for b in plan.buffers.values() if b.arg.role != "scratch"]
        size = max(1, sum(buffer.nbytes for buffer in arguments))
        needed = L2_MULTIPLE * device.target.l2_bytes // size + 1
        if 4 * size < device.free_bytes():
            needed = max(needed, 2)
        count = 1 if method.warm else min(needed, _MOST_CALLS)
        # Too few sets to flush each other are cold only on the first pass after the sweep.
        self._most_passes = _MOST_CALLS // count if method.warm or count == needed else 1
        self.sets: list[dict[str, int]] = [{} for _ in range(count)]
        self._originals: dict[str, int] = {}
        for buffer in arguments:
            stride = round_up(buffer.nbytes + buffer.offset_bytes, _SET_ALIGNMENT)
            slab = device.allocate(scope, stride * (count + (buffer.arg.role == "inout")))
            for index, addresses in enumerate(self.sets):
                addresses[buffer.name] = slab + index * stride + buffer.offset_bytes
            if buffer.name not in inputs:
                continue
            first = self.sets[0][buffer.name]
            device.upload(first, as_bytes(inputs[buffer.name], buffer.dtype.numpy, buffer.shape))
            for addresses in self.sets[1:]:
                device.copy(addresses[buffer.name], first, buffer.nbytes)
            if buffer.arg.role == "inout":
                self._originals[buffer.name] = slab + count * stride
                device.copy(self._originals[buffer.name], first, buffer.nbytes)
        self._swept = self.allocate(list(method.sweep.plan.buffers.values()))

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, int]:
        """Buffers of zeros that are the same for every set."""
        addresses = {
            buffer.name: self.device.allocate(self.scope, buffer.nbytes) for buffer in buffers
        }
        for buffer in buffers:
            self.device.fill(addresses[buffer.name], buffer.nbytes, 0)
        return addresses

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Whatever contenders allocate and capture within this is freed at its end."""
        lasting = self.scope
        try:
            with self.device.scope() as self.scope:
                yield
        finally:
            self.scope = lasting

    def restore(self) -> None:
        """Undo what earlier calls did to `inout` buffers."""
        for name, original in self._originals.items():
            for addresses in self.sets:
                self.device.copy(addresses[name], original, self.plan.buffers[name].nbytes)

    def read(self, buffer: Buffer) -> Array:
        self.device.wait(self.method.time_limit)
        data = self.device.download(self.sets[0][buffer.name], buffer.nbytes)
        return data.view(buffer.dtype.numpy).reshape(buffer.shape)

    def sample(self, replay: Replay, calls: int) -> float:
        self.restore()
        # Either way the GPU is busy while the host queues the graph, so that wait is not timed.
        if self.method.warm:
            replay()
        else:
            self.device.enqueue(self.method.sweep, self._swept)
        return self.device.time_us(replay, self.method.time_limit) / calls

    def race(
        self, contenders: Sequence[TimedOperation], each_turn: Callable[[], None] = lambda: None
    ) -> list[Timing]:
        """Time the contenders in turns, until the noise of each is small."""
        one_pass = list(range(len(self.sets)))
        graphs = []
        for contender in contenders:
            replay = contender.capture(one_pass)
            pass_us = min(self.sample(replay, 1) for _ in range(2))
            passes = min(self._most_passes, math.ceil(_REPLAY_US / max(pass_us, 1.0)))
            if passes > 1:
                replay = contender.capture(one_pass * passes)
            graphs.append((replay, len(one_pass) * passes))
            self.sample(*graphs[-1])
        samples: list[list[float]] = [[] for _ in graphs]
        deadline = time.monotonic() + self.method.max_seconds
        while not all(map(is_settled, samples)):
            turn = len(samples[0])
            if turn >= LEAST_SAMPLES and time.monotonic() > deadline:
                break
            for step in range(len(graphs)):
                index = (turn + step) % len(graphs)  # nobody is always first
                samples[index].append(self.sample(*graphs[index]))
            each_turn()
        return [Timing.of(series) for series in samples]


@dataclass(frozen=True)
class OnStream:
    """A contender that puts its work on the device's stream, given a set's addresses."""

    rig: TimingBuffers
    enqueue: Callable[[Addresses], None]

    def results(self) -> list[Array]:
        rig = self.rig
        for buffer in rig.plan.outputs:
            rig.device.fill(rig.sets[0][buffer.name], buffer.nbytes, 0xFF)
        rig.restore()
        self.enqueue(rig.sets[0])
        return [rig.read(buffer) for buffer in rig.plan.outputs]

    def capture(self, sets: Sequence[int]) -> Replay:
        def enqueue_all() -> None:
            for index in sets:
                self.enqueue(self.rig.sets[index])

        return self.rig.device.capture(self.rig.scope, enqueue_all)


def enter(rig: TimingBuffers, program: Program) -> TimedOperation:
    """`program` on the rig's buffers, matched to its own inputs and outputs by position."""
    own, shared = program.plan, rig.plan
    pairs = zip((*own.inputs, *own.outputs), (*shared.inputs, *shared.outputs), strict=True)
    aliases = {mine.name: theirs.name for mine, theirs in pairs}
    scratch = rig.allocate(own.scratch)

    def enqueue(addresses: Addresses) -> None:
        rig.device.enqueue(
            program, {**scratch, **{name: addresses[alias] for name, alias in aliases.items()}}
        )

    return OnStream(rig, enqueue)
