"""The peers that a recipe is timed against: a torch expression, or another recipe."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from kbuild.base.errors import CannotRun, RecipeError
from kbuild.device.program import Program
from kbuild.device.protocol import Array
from kbuild.measure.bench.timing import Replay, TimedOperation, TimingBuffers, program_operation
from kbuild.measure.verify.check import check
from kbuild.measure.verify.python import compile_expression, plan_values
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.model import Word

BENCH_ROUNDS = 2  # rounds of verification at the timed shape


class Peer(Protocol):
    """A peer's description. It is sent to the device's worker, which calls `prepare`."""

    @property
    def name(self) -> str: ...

    def prepare(self, buffers: TimingBuffers) -> TimedOperation: ...


def _buffer_types(plan: Plan) -> list[list[tuple[object, ...]]]:
    """Return the role, dtype, size and strides of each input, and of each output."""
    return [
        [(buffer.arg.role, buffer.dtype, buffer.size, buffer.strides) for buffer in buffers]
        for buffers in (plan.inputs, plan.outputs)
    ]


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


@dataclass(frozen=True)
class RecipePeer:
    name: str
    program: Program
    code: Word

    def prepare(self, buffers: TimingBuffers) -> TimedOperation:
        if _buffer_types(self.program.plan) != _buffer_types(buffers.plan):
            hint = (
                "a peer's inputs and outputs are matched by position,"
                " and need the same dtypes, sizes and strides"
            )
            raise RecipeError(
                f"the buffers of `{self.code.text}` differ from this recipe's",
                self.code.where,
                hint,
            )
        check(buffers.device, self.program, buffers.method.time_limit, BENCH_ROUNDS)
        return program_operation(buffers, self.program)


@dataclass(frozen=True)
class TorchPeer:
    name: str
    code: Word
    compiled: bool

    def prepare(self, buffers: TimingBuffers) -> TimedOperation:
        compile_expression(self.code)
        try:
            import torch
        except ImportError:
            raise CannotRun("torch is not installed") from None
        if not torch.cuda.is_available():
            raise CannotRun("this build of torch cannot use the GPU")
        return _TorchOperation(torch, buffers, self)


class _TorchOperation:
    def __init__(self, torch: Any, buffers: TimingBuffers, peer: TorchPeer) -> None:
        self._torch = torch
        self._buffers = buffers
        self._peer = peer
        self._stream = torch.cuda.ExternalStream(buffers.device.stream)
        dtypes = buffers.plan.config.known_dtypes
        values = {
            name: getattr(torch, dtypes[str(value)].long_name) if value in dtypes else value
            for name, value in plan_values(buffers.plan).items()
        }
        inputs = buffers.plan.inputs
        text = f"lambda {', '.join(buffer.name for buffer in inputs)}: ({peer.code.text.strip()}\n)"
        self._function: Callable[..., Any] = eval(
            text, {"torch": torch, "F": torch.nn.functional, **values}
        )
        if peer.compiled:
            torch.compiler.reset()
            self._function = torch.compile(self._function, dynamic=False, fullgraph=True)
        self._tensors = [
            [self._tensor(b, each.addresses[b.name]) for b in inputs] for each in buffers.sets
        ]

    def _tensor(self, buffer: Buffer, address: int) -> Any:
        # The array interface has no bf16 or fp8, so the bits are passed as integers.
        size = buffer.dtype.size
        interface = {
            "shape": (buffer.nbytes // size,),
            "typestr": "|i1" if size == 1 else f"<i{size}",
            "data": (address, False),
            "version": 2,
        }
        bits = self._torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device="cuda"
        )
        flat = bits.view(getattr(self._torch, buffer.dtype.long_name))
        return flat.as_strided(buffer.shape, buffer.element_strides)

    def results(self) -> list[Array]:
        torch, plan = self._torch, self._buffers.plan
        self._buffers.restore()
        try:
            with torch.cuda.stream(self._stream):
                returned = self._function(*self._tensors[0])
                tensors = [returned] if torch.is_tensor(returned) else list(returned)
                declared = [arg for arg in plan.config.recipe.args if arg.is_output]
                if len(tensors) == len(declared):  # an output that is not given is not compared
                    pairs = zip(declared, tensors, strict=True)
                    tensors = [tensor for arg, tensor in pairs if arg.name in plan.buffers]
                return [(t.double() if t.is_floating_point() else t).cpu().numpy() for t in tensors]
        except Exception as error:
            reason = f"{type(error).__name__}: {_first_line(str(error).strip())}"
            if self._peer.compiled:
                raise CannotRun(f"torch.compile failed: {reason}") from None
            raise RecipeError(f"the torch peer failed: {reason}", self._peer.code.where) from None

    def capture(self, sets: Sequence[int]) -> Replay:
        torch = self._torch
        graph = torch.cuda.CUDAGraph()
        # Holding one result for each set makes torch's outputs rotate, as kbuild's do.
        held: deque[Any] = deque(maxlen=len(self._tensors))
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                for index in sets:
                    if len(held) == held.maxlen:
                        held.popleft()
                    held.append(self._function(*self._tensors[index]))
        except RuntimeError as error:
            message = (
                f"the torch peer cannot be captured in a CUDA graph: {_first_line(str(error))}"
            )
            raise RecipeError(
                message, self._peer.code.where, "it must not wait for the GPU, as .item() does"
            ) from None

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return replay
