"""A recipe as a function of arrays."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from kbuild.runtime import arguments, driver
from kbuild.runtime.arrays import NUMPY, View, handle_of, library_of
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.launcher import Launcher
from kbuild.runtime.shortcut import MOST_KEPT, Passed, Shortcut
from kbuild.runtime.work import FORMATS, ArgumentError, Signature, Values, Work


class _Call(NamedTuple):
    """One call, checked and planned."""

    signature: Signature
    given: dict[str, Any]
    views: dict[str, View]
    values: Values
    device: int | None  # None for the CPU device
    work: Work
    launchers: dict[object, Launcher]  # of this plan, by the order of the arguments
    makers: dict[str, Callable[[], Any]]  # for the `out` buffers that were not passed

    @property
    def outputs(self) -> list[str]:
        return [each.name for each in self.signature.arguments if each.role in ("out", "inout")]

    def launcher(self) -> Launcher:
        assert self.device is not None
        if (order := (*self.given, *self.makers)) not in self.launchers:
            own = {a.name: a.dtype for a in self.signature.arguments if a.sizes is None}
            # A bf16 scalar is rounded when it is planned, so no parameter reads its slot.
            codes = {name: "d" if kind == "bf16" else FORMATS[kind] for name, kind in own.items()}
            formats = {name: codes.get(name, "Q") for name in order}
            self.launchers[order] = Launcher(driver.gpu(self.device), self.work, formats)
        return self.launchers[order]


class Kernel:
    """Call it with the recipe's arguments. It returns the `out` and `inout` buffers."""

    def __init__(
        self, signatures: Sequence[Signature], ordinal: int | None = None, on_cpu: bool = False
    ) -> None:
        self.signatures, self.__name__ = signatures, signatures[0].name
        self._ordinal, self._on_cpu = ordinal, on_cpu
        self._plans: dict[object, tuple[Work, dict[object, Launcher]]] = {}
        self._shortcuts: dict[object, Shortcut] = {}
        self.call: Callable[..., Any] = self._dispatch  # then the shortcut last used

    def __repr__(self) -> str:
        return (
            f"<kernel {self.__name__}({', '.join(a.name for a in self.signatures[0].arguments)})>"
        )

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> Any: ...

    else:
        __call__ = property(operator.attrgetter("call"))  # with no frame in between

    def _dispatch(self, /, *args: Any, stream: Any = None, **named: Any) -> Any:
        given = (*args, *named.values())
        if shortcut := self._shortcuts.get((*map(type, given), *named)):
            if not named:
                self.call = shortcut.call
            return shortcut.call(*given, stream=stream)
        return self._call_afresh(tuple(named), given, stream)

    def torch_op(self, name: str | None = None) -> Callable[..., Any]:
        """Register a torch custom op, and return a function that torch.compile can trace."""
        from kbuild.runtime.torch_op import register

        return register(self, name)

    def plan(self, signature: Signature, values: Values, device: int | None) -> Work:
        return self._plan(signature, values, device)[0]

    def _plan(
        self, signature: Signature, values: Values, device: int | None
    ) -> tuple[Work, dict[object, Launcher]]:
        passed = {each.name for each in signature.arguments if each.role == "scalar"}
        key = id(signature), device, repr(sorted(x for x in values.items() if x[0] not in passed))
        if (found := self._plans.get(key)) is None:
            if len(self._plans) >= MOST_KEPT:
                self._plans = {}
            card = None if device is None else driver.gpu(device).card
            found = self._plans[key] = signature.plan(values, card), {}
        return found

    def _call_afresh(self, keywords: Sequence[str], given: Sequence[Any], stream: Any) -> Any:
        count = len(given) - len(keywords)
        try:
            named = dict(zip(keywords, given[count:], strict=True))
            names = arguments.name_each(self.signatures[0], given[:count], named)
            passed = dict(zip(names, given, strict=True))
            call, handle = self._check(passed, stream)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        if call.views and all(
            v.device is not None and v.library.traits for v in call.views.values()
        ):
            self._remember(call, passed, keywords)
        return _run(call, handle, stream)

    def _check(self, passed: Mapping[str, Any], stream: Any) -> tuple[_Call, int]:
        given = {name: value for name, value in passed.items() if value is not None}
        buffers = {each.name for each in self.signatures[0].arguments if each.sizes is not None}
        arrays = {name: array for name, array in given.items() if name in buffers}
        # A library that knows the caller's stream goes first, so that DLPack can be told of it.
        order = sorted(arrays, key=lambda name: not getattr(library_of(arrays[name]), "traits", ""))
        views, handle = {}, None if stream is None else handle_of(stream)
        for name in order:
            views[name] = view = arguments.view_of(name, arrays[name], handle or 0)
            if handle is None and view.device is not None:
                handle = view.library.stream(view.device)()
        device = self._device_for(views)
        signature = arguments.choose_variant(self.signatures, {n: views[n].dtype for n in arrays})
        values = arguments.read_values(signature, given, {name: views[name] for name in arrays})
        work, launchers = self._plan(signature, values, device)
        arguments.check_shapes(work, views, {name: values[name] for name in signature.dimensions})
        library, like = (views[order[0]].library, arrays[order[0]]) if order else (NUMPY, None)
        makers = {}
        for each in (a for a in signature.arguments if a.name in buffers - arrays.keys()):
            shape, dtype = work.buffers[each.name].shape, DTYPES[each.dtype]
            try:
                makers[each.name] = library.maker(like, shape, dtype)
            except ArgumentError as error:
                raise ArgumentError(f"`{each.name}`: {error}") from None
        return _Call(signature, given, views, values, device, work, launchers, makers), handle or 0

    def _device_for(self, views: Mapping[str, View]) -> int | None:
        device = arguments.common_device(views, self._ordinal)
        for name, view in views.items():
            if (
                view.device is not None
                if self._on_cpu
                else view.device is None and view.library.traits
            ):
                place = "the CPU device" if self._on_cpu else "a GPU"
                where = arguments.place_of(view.device)
                raise ArgumentError(f"`{name}` is on {where}, and the kernel runs on {place}")
        if self._on_cpu or device is not None:
            return device
        return driver.current_ordinal() if self._ordinal is None else self._ordinal

    def _remember(self, call: _Call, passed: Mapping[str, Any], keywords: Sequence[str]) -> None:
        form = (*map(type, passed.values()), *keywords)
        if (shortcut := self._shortcuts.get(form)) is None:
            planned = {a.name for s in self.signatures for a in s.arguments if a.role == "planned"}
            planned |= set(call.signature.dimensions)
            libraries = {name: view.library for name, view in call.views.items()}
            kinds = [Passed(type(v), libraries.get(n), n in planned) for n, v in passed.items()]
            places = {name: index for index, name in enumerate((*passed, *call.makers))}
            results = [places[name] for name in call.outputs]
            afresh = functools.partial(self._call_afresh, keywords)
            shortcut = Shortcut(kinds, len(call.makers), results, self._dispatch, afresh)
            self._shortcuts[form] = shortcut
        library, launcher = next(iter(call.views.values())).library, call.launcher()
        assert call.device is not None
        shortcut.add(
            list(passed.values()),
            *(launcher.lock, launcher.pack, launcher.slots, launcher.enqueue),
            *(library.stream(call.device), functools.partial(library.using, device=call.device)),
            *call.makers.values(),
        )


def _run(call: _Call, handle: int, stream: Any) -> Any:
    first = next(iter(call.views.values()), None)
    is_on_host = first is None or first.device is None
    with contextlib.ExitStack() as stack:
        if first and first.device is not None and stream is not None:
            stack.enter_context(first.library.using(stream, first.device))
        arrays = {**call.given, **{name: make() for name, make in call.makers.items()}}
    views = {**call.views, **{n: arguments.view_of(n, arrays[n], handle) for n in call.makers}}
    addresses = {name: view.address for name, view in views.items()}
    if call.device is None:
        assert call.signature.interpret
        call.signature.interpret(call.values, addresses)
    elif is_on_host:
        _through_gpu(call, addresses, handle)
    else:
        _launch(call, addresses, handle)
        if stream is None and not all(view.library.traits for view in views.values()):
            with driver.gpu(call.device).current():
                driver.call("cuStreamSynchronize", c_void_p(handle))
    for name in call.outputs:
        if views[name].library is NUMPY and views[name].keeper is not arrays[name]:
            arrays[name][...] = views[name].keeper
    results = tuple(arrays[name] for name in call.outputs)
    return results if len(results) > 1 else results[0] if results else None


def _launch(call: _Call, addresses: Mapping[str, int], stream: int) -> None:
    values = {**call.values, **addresses}
    launcher = call.launcher()
    with launcher.lock:
        launcher.pack(launcher.slots, 0, *(values[name] for name in (*call.given, *call.makers)))
        launcher.enqueue(stream)


def _through_gpu(call: _Call, on_host: Mapping[str, int], handle: int) -> None:
    assert call.device is not None
    sizes = {name: c_size_t(call.work.buffers[name].nbytes) for name in on_host}
    on_gpu, stream = {}, c_void_p(handle)
    with driver.gpu(call.device).current(), contextlib.ExitStack() as stack:
        for each in (a for a in call.signature.arguments if a.name in on_host):
            name, size = each.name, sizes[each.name]
            on_gpu[name] = driver.ask(c_uint64, "cuMemAlloc_v2", c_size_t(size.value or 1))
            stack.callback(driver.library().cuMemFree_v2, c_uint64(on_gpu[name]))
            if each.role != "out" and size.value:
                ends = c_uint64(on_gpu[name]), c_void_p(on_host[name])
                driver.call("cuMemcpyHtoDAsync_v2", *ends, size, stream)
        _launch(call, on_gpu, handle)
        for name in (name for name in call.outputs if sizes[name].value):
            back = c_void_p(on_host[name]), c_uint64(on_gpu[name])
            driver.call("cuMemcpyDtoHAsync_v2", *back, sizes[name], stream)
        driver.call("cuStreamSynchronize", stream)
