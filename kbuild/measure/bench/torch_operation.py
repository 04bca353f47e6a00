"""A torch expression on the timing buffers, eager or compiled."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from kbuild.base.errors import CannotRun, RecipeError, first_line
from kbuild.device.protocol import Array, TimingDevice
from kbuild.measure.bench.timing import Replay, TimingBuffers
from kbuild.measure.verify.python import compile_expression, plain_callable, plan_values
from kbuild.plan.plan import Buffer
from kbuild.recipe.model import Word
from kbuild.runtime.dtypes import DTYPES

# A sweep compiles while other processes use the GPU. Inductor must not remember which of its
# kernels seemed fastest then, but time them again when the GPU is idle.
_SWEEP_COMPILE_OPTIONS = {"autotune_local_cache": False}


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise CannotRun("torch is not installed") from None
    if not torch.cuda.is_available():
        raise CannotRun("this build of torch cannot use the GPU")
    return torch


def preload_torch(device: TimingDevice, with_compiler: bool) -> None:
    """Do the slow imports ahead, in one of several processes. A peer reports what fails here."""
    # Otherwise each process would start a compiling process for each core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with contextlib.suppress(Exception):
        import_torch()
        if with_compiler:
            importlib.import_module("torch._inductor.compile_fx")


def tensor_at(torch: Any, buffer: Buffer, address: int) -> Any:
    # The array interface has no bf16 or fp8, so the bits are passed as integers.
    size = buffer.dtype.size
    interface = {
        "shape": (buffer.nbytes // size,),
        "typestr": "|i1" if size == 1 else f"<i{size}",
        "data": (address, False),
        "version": 2,
    }
    bits = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    flat = bits.view(getattr(torch, buffer.dtype.long_name))
    return flat.as_strided(buffer.shape, buffer.element_strides)


def _to_host(torch: Any, tensor: Any) -> Array:
    tensor = tensor.detach().contiguous().cpu()
    for dtype in DTYPES.values():
        if not dtype.is_in_numpy and tensor.dtype == getattr(torch, dtype.long_name):
            tensor = tensor.view(getattr(torch, f"int{8 * dtype.size}"))
            bits: Array = tensor.numpy()
            return bits.view(dtype.numpy)
    array: Array = tensor.numpy()
    return array


def _are_views(tensors: Sequence[Any], inputs: Sequence[Any]) -> bool:
    storages = {each.untyped_storage().data_ptr() for each in inputs}
    return bool(tensors) and all(each.untyped_storage().data_ptr() in storages for each in tensors)


def _headline(error: BaseException) -> str:
    return first_line(str(error).strip())


class TorchOperation:
    def __init__(
        self,
        buffers: TimingBuffers,
        code: Word,
        setup: Sequence[tuple[str, Word]],
        is_compiled: bool,
        is_in_sweep: bool,
    ) -> None:
        compile_expression(code)
        torch = self._torch = import_torch()
        self._buffers = buffers
        self._code = code
        self._is_compiled = is_compiled
        self._is_in_sweep = is_in_sweep
        self._stream = torch.cuda.ExternalStream(buffers.device.stream)
        dtypes = buffers.plan.config.known_dtypes
        values = {
            name: getattr(torch, dtypes[str(value)].long_name) if value in dtypes else value
            for name, value in plan_values(buffers.plan).items()
        }
        values = {"torch": torch, "F": torch.nn.functional, **values}
        sets = [
            {b.name: tensor_at(torch, b, each.addresses[b.name]) for b in buffers.plan.inputs}
            for each in buffers.sets
        ]
        self._first_inputs = list(sets[0].values())
        for name, step in setup:
            self._set_up(name, step, values, sets)
        self._arguments = [list(each.values()) for each in sets]
        text = f"lambda {', '.join(sets[0])}: ({code.text.strip()}\n)"
        self._function: Callable[..., Any] = eval(text, values)
        if is_compiled:
            self._function = self._compiled(self._function)

    def _set_up(
        self, name: str, code: Word, values: dict[str, Any], sets: list[dict[str, Any]]
    ) -> None:
        """Give each set its own value of `name`, so that the timed calls read it cold."""
        what = f"the setup of `{name}`"
        recipe = self._buffers.plan.config.recipe
        evaluate = plain_callable(code, recipe, {*values, *sets[0]}, what)
        self._buffers.restore()
        with self._running(code, what):
            for each in sets:
                each[name] = evaluate({**values, **each})

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile for this one shape. With `fullgraph`, torch raises where it would run eagerly.

        The function is new code, so no earlier shape counts toward its limit of recompilations.
        """
        torch = self._torch
        options = _SWEEP_COMPILE_OPTIONS if self._is_in_sweep else None
        with self._running(self._code, "torch.compile", is_compiling=True):
            compiled: Callable[..., Any] = torch.compile(
                function, dynamic=False, fullgraph=True, options=options
            )
        config = importlib.import_module("torch._dynamo").config
        if compiled is function or config.disable or config.suppress_errors:
            hint = (
                "unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS"
            )
            raise CannotRun("torch.compile is set to run eagerly", hint=hint)
        self._buffers.scope.callback(torch.compiler.reset)
        return compiled

    @contextlib.contextmanager
    def _running(self, code: Word, what: str, is_compiling: bool = False) -> Iterator[None]:
        """Work on the device's stream, and report what torch raises."""
        try:
            with self._torch.cuda.stream(self._stream):
                yield
        except Exception as error:
            reason = f"{type(error).__name__}: {_headline(error)}"
            if is_compiling:
                raise CannotRun(f"torch.compile failed: {reason}") from None
            if self._is_in_sweep and not isinstance(error, NameError | AttributeError):
                raise CannotRun(f"{what} refused this shape: {reason}") from None
            raise RecipeError(f"{what} failed: {reason}", code.where) from None

    def results(self) -> list[Array]:
        torch, plan = self._torch, self._buffers.plan
        self._buffers.restore()
        writes_before = [each._version for each in self._first_inputs]
        with self._running(self._code, "the torch peer", self._is_compiled):
            returned = self._function(*self._arguments[0])
            tensors = [returned] if torch.is_tensor(returned) else list(returned)
            declared = [arg for arg in plan.config.recipe.args if arg.is_output]
            if len(tensors) == len(declared):  # an output that is not given is not compared
                pairs = zip(declared, tensors, strict=True)
                tensors = [tensor for arg, tensor in pairs if arg.name in plan.buffers]
            results = [_to_host(torch, tensor) for tensor in tensors]
        writes_after = [each._version for each in self._first_inputs]
        if writes_after == writes_before and _are_views(tensors, self._first_inputs):
            hint = "have it copy, as `.clone(memory_format=torch.contiguous_format)` does"
            raise CannotRun("it only returns a view of an input, and launches nothing", hint=hint)
        return results

    def capture(self, sets: Sequence[int]) -> Replay:
        torch = self._torch
        # Another peer may have made torch compile again, which it cannot do during a capture.
        with self._running(self._code, "the torch peer", self._is_compiled):
            for arguments in self._arguments[:2]:
                self._function(*arguments)
        graph = torch.cuda.CUDAGraph()
        # Holding one result for each set makes torch's outputs rotate, as kbuild's do.
        held: deque[Any] = deque(maxlen=len(self._arguments))
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                for index in sets:
                    if len(held) == held.maxlen:
                        held.popleft()
                    held.append(self._function(*self._arguments[index]))
        except RuntimeError as error:
            cause = error.__context__ or error  # Ending a broken capture raises an error too.
            message = f"the torch peer cannot be captured in a CUDA graph: {_headline(cause)}"
            raise RecipeError(
                message, self._code.where, "it must not wait for the GPU, as .item() does"
            ) from None

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return replay
