"""A recipe as a function of arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from . import arguments, driver, dynamo
from .arrays import NUMPY, TORCH, View, handle_of, library_of
from .binding import Binding
from .checked_call import CheckedCall, PlannedShape
from .dtypes import DTYPES
from .errors import ArgumentError
from .shortcut import MOST_SHAPES_KEPT, Call, PassedArgument, Shortcut, form_of
from .signature import PlanFunction, Signature
from .work import ALIGNMENT

if TYPE_CHECKING:
    from .torch_autograd import Recorder

# A graph that torch has traced names a kernel by its identity, and finds it here.
KERNELS: dict[str, Kernel] = {}


class Kernel:
    """Call it with the recipe's arguments. It returns the `out` and `inout` buffers."""

    def __init__(
        self,
        signatures: Sequence[Signature],
        identity: str,
        load_again: Callable[[], Kernel],
        ordinal: int | None = None,
        on_cpu: bool = False,
    ) -> None:
        """`identity` is equal, in any process, for kernels that can stand for each other.

        `load_again` is what a pickle of the kernel holds.
        """
        self.signatures = signatures
        self.identity = identity
        self.__name__ = signatures[0].name
        self._load_again = load_again
        self._ordinal = ordinal
        self._on_cpu = on_cpu
        self._plan_functions: dict[object, PlanFunction] = {}
        self._bindings: dict[object, Binding] = {}
        self._shapes: dict[object, PlannedShape] = {}
        self._shortcuts: dict[object, Shortcut] = {}
        self.call_eagerly: Call = self._dispatch  # later, the shortcut that was used last
        KERNELS[identity] = self

    def __repr__(self) -> str:
        names = ", ".join(argument.name for argument in self.signatures[0].arguments)
        return f"<kernel {self.__name__}({names})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._load_again, ()

    def __copy__(self) -> Kernel:
        return self  # as for a function, since nothing that a caller can see ever changes

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> Any:
        if named or (dynamo.has_torch() and dynamo.is_compiling()):
            return self.call_with((*args, *named.values()), tuple(named), stream)
        return self.call_eagerly(args, (), stream)  # as `call_with` would, with one frame less

    def call_with(self, given: tuple[Any, ...], keywords: tuple[str, ...], stream: Any) -> Any:
        """Make a call, of which the last arguments were passed by `keywords`."""
        if dynamo.has_torch() and dynamo.is_compiling():
            from .torch_calls import call_traced

            return call_traced(self, given, keywords, stream)
        return self.call_eagerly(given, keywords, stream)

    def torch_op(self, name: str | None = None) -> Callable[..., Any]:
        """Register a torch custom op, and return a function that calls it."""
        from .torch_calls import OpFunction

        return OpFunction(self, name)

    def plan_function(self, signature: Signature, device: int | None) -> PlanFunction:
        """Return the planner of one variant for a GPU or, given None, for the CPU device."""
        key = id(signature), device
        if key not in self._plan_functions:
            card = None if device is None else driver.gpu(device).card
            self._plan_functions[key] = signature.planner_for(card)
        return self._plan_functions[key]

    def _dispatch(self, given: tuple[Any, ...], keywords: tuple[str, ...], stream: Any) -> Any:
        if shortcut := self._shortcuts.get(form_of(given, keywords)):
            self.call_eagerly = shortcut.call
            return shortcut.call(given, keywords, stream)
        return self._check_and_call(given, keywords, stream)

    def _check_and_call(
        self, given: tuple[Any, ...], keywords: tuple[str, ...], stream: Any
    ) -> Any:
        """Make a call with every check."""
        tensors = [value for value in given if library_of(value) is TORCH]
        is_traced = bool(tensors) and TORCH.is_tracing(tensors)
        if is_traced:
            from .torch_calls import call_traced, can_trace

            if can_trace(given, stream):
                return call_traced(self, given, keywords, stream)
        try:
            passed = arguments.name_arguments(self.signatures[0], given, keywords)
            call = self._check(passed, stream)
            recorder = _recorder_for(call, passed, tensors)
            if _suits_a_shortcut(call, given) and not is_traced:
                shortcut = self._shortcut_for(call, passed, keywords)
                shortcut.learn(given, call.binding, list(call.allocators.values()), recorder)
            if not (recorder and sys.modules["torch"].is_grad_enabled()):
                return call.run(stream)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        return recorder.record(partial(call.run, stream), given)

    def _check(self, passed: Mapping[str, Any], stream: Any) -> CheckedCall:
        given = arguments.present(self.signatures[0], passed)
        buffers = {each.name for each in self.signatures[0].arguments if each.is_buffer}
        arrays = {name: array for name, array in given.items() if name in buffers}
        views, handle = _view_arrays(arrays, stream)
        device = self._device_for(views)
        dtypes = {name: views[name].dtype for name in arrays}
        signature = arguments.choose_variant(self.signatures, dtypes)
        for argument in signature.arguments:
            name = argument.name
            if name in arrays and argument.is_output:
                arguments.check_writable(argument, arrays[name], views[name])
            elif name in given and not argument.is_buffer:
                given[name] = arguments.read_scalar(name, DTYPES[argument.dtype], given[name])

        binding = self._binding_for(signature, passed, device)
        shapes = [views[name].shape for name in arrays]
        declared_shapes, leading = binding.declared_shapes(shapes)
        addresses = [_address_to_plan_for(views[name]) for name in arrays]
        values = binding.read_values(declared_shapes, addresses, [given.get(n) for n in passed])
        binding.add_strides(values, shapes, [views[name].strides for name in arrays])
        unplanned = {a.name for a in signature.arguments if not a.is_buffer and not a.affects_plan}
        planned = repr([item for item in values.items() if item[0] not in unplanned])
        key = binding, *declared_shapes, planned
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) >= MOST_SHAPES_KEPT:
                self._shapes.clear()
            shape = self._shapes[key] = PlannedShape(binding, binding.plan(values, declared_shapes))

        first = next(iter(views), None)
        library = NUMPY if first is None else views[first].library
        allocators = {}
        for name, dtype in binding.allocated.items():
            try:
                allocators[name] = library.allocator(arrays.get(first or ""), dtype)
            except ArgumentError as error:
                raise ArgumentError(f"`{name}`: {error}") from None
        output_shapes = binding.shapes_to_allocate(shape.work, leading)
        return CheckedCall(binding, shape, values, arrays, views, allocators, output_shapes, handle)

    def _binding_for(
        self, signature: Signature, passed: Mapping[str, Any], device: int | None
    ) -> Binding:
        present = arguments.present(signature, passed)
        allocated = arguments.to_allocate(signature, passed)
        key = id(signature), device, tuple(passed), tuple(present), *(b.name for b in allocated)
        if key not in self._bindings:
            plan_function = self.plan_function(signature, device)
            self._bindings[key] = Binding(signature, passed, device, plan_function)
        return self._bindings[key]

    def _device_for(self, views: Mapping[str, View]) -> int | None:
        """Return the GPU that the call runs on, or None for the CPU device."""
        device = arguments.common_device(views, self._ordinal)
        for name, view in views.items():
            where = f"`{name}` is on {arguments.place_of(view.device)}"
            if self._on_cpu and view.device is not None:
                raise ArgumentError(f"{where}, and the kernel runs on the CPU device")
            if not self._on_cpu and view.device is None and view.library is not NUMPY:
                raise ArgumentError(f"{where}, and the kernel runs on a GPU")
        if self._on_cpu or device is not None:
            return device
        return driver.current_ordinal() if self._ordinal is None else self._ordinal

    def _shortcut_for(
        self, call: CheckedCall, passed: Mapping[str, Any], keywords: tuple[str, ...]
    ) -> Shortcut:
        form = form_of(passed.values(), keywords)
        if form not in self._shortcuts:
            planned = {a.name for s in self.signatures for a in s.arguments if a.affects_plan}
            planned.update(call.binding.signature.dimensions)
            libraries = {name: view.library for name, view in call.views.items()}
            described = [
                PassedArgument(name, value, libraries.get(name), name in planned)
                for name, value in passed.items()
            ]
            self._shortcuts[form] = Shortcut(
                described, keywords, call.binding, self._dispatch, self._check_and_call
            )
        return self._shortcuts[form]


def _suits_a_shortcut(call: CheckedCall, given: Sequence[Any]) -> bool:
    libraries = list(filter(None, map(library_of, given)))
    on_a_gpu = all(view.device is not None for view in call.views.values())
    return bool(libraries) and on_a_gpu and all(each.has_shortcuts() for each in libraries)


def _recorder_for(
    call: CheckedCall, passed: Mapping[str, Any], tensors: Sequence[Any]
) -> Recorder | None:
    if not any(tensor.requires_grad for tensor in tensors):
        return None
    from .torch_autograd import Recorder

    return Recorder(call.binding, passed)


def _view_arrays(arrays: Mapping[str, Any], stream: Any) -> tuple[dict[str, View], int]:
    """Return a view of each array, and the handle of the stream that the call runs on."""

    def lacks_streams(name: str) -> bool:
        library = library_of(arrays[name])
        return library is None or not library.has_streams

    views = {}
    handle = None if stream is None else handle_of(stream)
    # A library that knows the caller's stream goes first, so that DLPack can be told of it.
    for name in sorted(arrays, key=lacks_streams):
        view = views[name] = arguments.view_of(name, arrays[name], handle or 0)
        if handle is None and view.device is not None:
            handle = view.library.current_stream_getter(view.device)()
    return views, handle or 0


def _address_to_plan_for(view: View) -> int:
    """An array on the host is copied to aligned memory, so its own address does not matter."""
    return ALIGNMENT if view.device is None else view.address
