"""Record an eager call in autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from .binding import Binding
from .checked_call import as_result
from .errors import ArgumentError
from .torch_gradients import ForwardCall, gradients, saved_names


class Recorder:
    """Serves the calls of one binding in which some tensor requires a gradient."""

    def __init__(self, binding: Binding, passed: Mapping[str, Any]) -> None:
        """`passed` is any one such call."""
        self.signature = binding.signature
        self.outputs = binding.outputs
        positions = {name: position for position, name in enumerate(passed)}
        tensors = [name for name in binding.arrays if isinstance(passed[name], torch.Tensor)]
        self.written = [name for name in binding.written if name in tensors]
        # Autograd takes the first tensor to be the one that is written, if that is a view.
        self.tensors = {name: positions[name] for name in (*self.written, *tensors)}
        buffers = {each.name for each in self.signature.arguments if each.is_buffer}
        self.numbers = {
            name: position
            for name, position in positions.items()
            if name not in buffers and passed[name] is not None
        }
        self._foreign = [name for name in binding.arrays if name not in tensors]

    @cached_property
    def saved(self) -> list[str]:
        """Asking this loads the backward, which a call with no gradient never needs."""
        return saved_names(self.signature)

    def record(self, run: Callable[[], Any], given: Sequence[Any]) -> Any:
        """Return the outputs of `run`, which makes the call, as results of the tensors `given`."""
        tensors = [given[position] for position in self.tensors.values()]
        if self._foreign or (self.written and self.signature.backward is None):
            return self._record_without_backward(run, tensors)
        for name, tensor in zip(self.written, tensors, strict=False):
            if _is_of_a_leaf(tensor):
                raise ArgumentError(
                    f"{self.signature.name}: `{name}` is written to, and is a leaf that requires a"
                    f" gradient, or a view of one. Pass `{name}.clone()`, or use torch.no_grad()"
                )
        return _Call.apply(self, run, given, *tensors)

    def _record_without_backward(self, run: Callable[[], Any], tensors: Sequence[Any]) -> Any:
        """Make the call, and then mark each output so that a gradient for it raises an error.

        One node for all the outputs would not do, since torch allows that for no view or leaf.
        """
        with torch.no_grad():
            results = run()
        outputs = list(results or ()) if len(self.outputs) != 1 else [results]
        by_name = dict(zip(self.tensors, tensors, strict=True))
        inputs = {n: t for n, t in by_name.items() if self.signature.argument(n).role != "out"}
        cause = next((name for name, tensor in inputs.items() if tensor.requires_grad), "")
        if self._foreign:
            message = f"`{self._foreign[0]}` of `{self.signature.name}` is not a torch tensor"
        else:
            message = f"`{self.signature.name}` has no backward"
        message += f", so no gradient can pass through this call{cause and f' to `{cause}`'}"
        for position, (name, output) in enumerate(zip(self.outputs, outputs, strict=True)):
            if isinstance(output, torch.Tensor) and output.is_floating_point():
                in_place = name not in self.written or not _is_of_a_leaf(output)
                outputs[position] = _NoBackward.apply(output, in_place, message, *inputs.values())
        return as_result(outputs)


def _is_of_a_leaf(tensor: Any) -> bool:
    """Return whether autograd forbids writing to this tensor."""
    base = tensor if tensor._base is None else tensor._base
    return bool(tensor.requires_grad and (tensor.is_leaf or base.is_leaf))


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, run: Callable[[], Any], given: Sequence[Any], *tensors: Any
    ) -> Any:
        results = run()
        buffers = dict(zip(recorder.tensors, tensors, strict=True))
        outputs = results if type(results) is tuple else (results,)
        buffers.update(zip(recorder.outputs, outputs, strict=False))
        if recorder.written:
            ctx.mark_dirty(*tensors[: len(recorder.written)])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(buffers.get, recorder.saved))
        ctx.recorder = recorder
        ctx.numbers = {name: given[position] for name, position in recorder.numbers.items()}
        ctx.shapes = {name: each.shape for name, each in buffers.items() if each is not None}
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        recorder = ctx.recorder
        pairs = zip(recorder.outputs, grads, strict=True)
        arrived = {name: grad for name, grad in pairs if grad is not None}
        needs = zip(recorder.tensors, ctx.needs_input_grad[3:], strict=True)
        wanted = [name for name, is_needed in needs if is_needed]
        found = {}
        if arrived:
            saved = dict(zip(recorder.saved, ctx.saved_tensors, strict=True))
            call = ForwardCall(recorder.signature, saved, ctx.numbers, ctx.shapes)
            found = dict(zip(wanted, gradients(call, arrived, wanted), strict=True))
        return None, None, None, *map(found.get, recorder.tensors)


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, output: Any, in_place: bool, message: str, *inputs: Any) -> Any:
        if in_place:
            ctx.mark_dirty(output)
        ctx.message = message
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        raise RuntimeError(ctx.message)
