"""A recipe as a function of arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import arguments, driver
from .arrays import NUMPY, View, handle_of, library_of
from .binding import Binding
from .checked_call import CheckedCall, PlannedShape
from .dtypes import DTYPES
from .errors import ArgumentError
from .shortcut import MOST_SHAPES_KEPT, PassedArgument, Shortcut
from .signature import PlanFunction, Signature
from .work import ALIGNMENT


class Kernel:
    """Call it with the recipe's arguments. It returns the `out` and `inout` buffers."""

    def __init__(
        self, signatures: Sequence[Signature], ordinal: int | None = None, on_cpu: bool = False
    ) -> None:
        self.signatures = signatures
        self.__name__ = signatures[0].name
        self._ordinal = ordinal
        self._on_cpu = on_cpu
        self._plan_functions: dict[object, PlanFunction] = {}
        self._bindings: dict[object, Binding] = {}
        self._shapes: dict[object, PlannedShape] = {}
        self._shortcuts: dict[object, Shortcut] = {}
        self.call: Callable[..., Any] = self._dispatch  # later, the shortcut that was used last

    def __repr__(self) -> str:
        names = ", ".join(argument.name for argument in self.signatures[0].arguments)
        return f"<kernel {self.__name__}({names})>"

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> Any: ...

    else:
        __call__ = property(operator.attrgetter("call"))  # a method would add a Python frame

    def torch_op(self, name: str | None = None) -> Callable[..., Any]:
        """Register a torch custom op, and return a function that torch.compile can trace."""
        from .torch_op import register

        return register(self, name)

    def plan_function(self, signature: Signature, device: int | None) -> PlanFunction:
        """Return the planner of one variant for a GPU or, given None, for the CPU device."""
        key = id(signature), device
        if key not in self._plan_functions:
            card = None if device is None else driver.gpu(device).card
            self._plan_functions[key] = signature.planner_for(card)
        return self._plan_functions[key]

    def _dispatch(self, /, *args: Any, stream: Any = None, **named: Any) -> Any:
        given = (*args, *named.values())
        if shortcut := self._shortcuts.get((*map(type, given), *named)):
            if not named:
                self.call = shortcut.call
            return shortcut.call(*given, stream=stream)
        return self._check_and_call(tuple(named), given, stream)

    def _check_and_call(self, keywords: Sequence[str], given: Sequence[Any], stream: Any) -> Any:
        """Make a call with every check. The last of `given` were passed by `keywords`."""
        count = len(given) - len(keywords)
        named = dict(zip(keywords, given[count:], strict=True))
        try:
            passed = arguments.name_arguments(self.signatures[0], given[:count], named)
            call = self._check(passed, stream)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        views = call.views.values()
        if views and all(v.device is not None and v.library.has_streams for v in views):
            self._shortcut_for(call, passed, keywords).learn(
                given, call.binding, list(call.allocators.values())
            )
        return call.run(stream)

    def _check(self, passed: Mapping[str, Any], stream: Any) -> CheckedCall:
        given = {name: value for name, value in passed.items() if value is not None}
        buffers = {each.name for each in self.signatures[0].arguments if each.is_buffer}
        arrays = {name: array for name, array in given.items() if name in buffers}
        views, handle = _view_arrays(arrays, stream)
        device = self._device_for(views)
        dtypes = {name: views[name].dtype for name in arrays}
        signature = arguments.choose_variant(self.signatures, dtypes)
        for argument in signature.arguments:
            name = argument.name
            if name in arrays:
                arguments.check_array(argument, arrays[name], views[name])
            elif not argument.is_buffer:
                given[name] = arguments.read_scalar(name, DTYPES[argument.dtype], given[name])

        binding = self._binding_for(signature, passed, device)
        shapes = tuple(views[name].shape for name in arrays)
        addresses = [_address_to_plan_for(views[name]) for name in arrays]
        values = binding.read_values(shapes, addresses, [given.get(name) for name in passed])
        unplanned = {a.name for a in signature.arguments if not a.is_buffer and not a.affects_plan}
        key = binding, shapes, repr([item for item in values.items() if item[0] not in unplanned])
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) >= MOST_SHAPES_KEPT:
                self._shapes.clear()
            shape = self._shapes[key] = PlannedShape(binding, binding.plan(values, shapes))

        first = next(iter(views), None)
        library = NUMPY if first is None else views[first].library
        allocators = {}
        for name, dtype in binding.allocated.items():
            like = None if first is None else arrays[first]
            try:
                allocators[name] = library.allocator(like, dtype, len(shape.work.shapes[name]))
            except ArgumentError as error:
                raise ArgumentError(f"`{name}`: {error}") from None
        return CheckedCall(binding, shape, values, arrays, views, allocators, handle)

    def _binding_for(
        self, signature: Signature, passed: Mapping[str, Any], device: int | None
    ) -> Binding:
        key = id(signature), device, *((name, value is None) for name, value in passed.items())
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
        self, call: CheckedCall, passed: Mapping[str, Any], keywords: Sequence[str]
    ) -> Shortcut:
        form = (*map(type, passed.values()), *keywords)
        if form not in self._shortcuts:
            planned = {a.name for s in self.signatures for a in s.arguments if a.affects_plan}
            planned.update(call.binding.signature.dimensions)
            libraries = {name: view.library for name, view in call.views.items()}
            described = [
                PassedArgument(type(value), libraries.get(name), name in planned)
                for name, value in passed.items()
            ]
            # An `out` buffer that was passed as None is found where it is allocated.
            positions = {name: at for at, name in enumerate((*passed, *call.allocators))}
            self._shortcuts[form] = Shortcut(
                described,
                len(call.allocators),
                [positions[name] for name in call.binding.outputs],
                self._dispatch,
                functools.partial(self._check_and_call, keywords),
            )
        return self._shortcuts[form]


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
