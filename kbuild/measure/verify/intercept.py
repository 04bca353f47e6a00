"""Run a reference with each of its operations passed through a function that may change it.

Unlike the tape in autodiff/, this keeps every dtype and takes every function, so that any reference
can run under it. What it cannot see, such as the inside of a library, is left as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.libraries import CONVERTERS, MAKERS, NumpyArrays, Overlay, TorchArrays

Evaluator = Callable[[Sequence[Any]], Any]  # does an operation on these operands


class Handler:
    """Changes the results of a reference's operations. This one leaves them as they are."""

    def __call__(self, name: str, compute: Evaluator, operands: Sequence[Any]) -> Any:
        """Do an operation on arrays, and return the result to use."""
        return compute(operands)

    def scalar(self, result: float) -> float:
        """Return what to use for a result that involves no array. A loop may make millions."""
        return result


_HANDLER: ContextVar[Handler] = ContextVar("handler")


def _converted(nested: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(nested, tuple) and hasattr(nested, "_fields"):
        return type(nested)(*(_converted(item, convert) for item in nested))
    if type(nested) in (list, tuple):
        return type(nested)(_converted(item, convert) for item in nested)
    if type(nested) is dict:
        return {key: _converted(item, convert) for key, item in nested.items()}
    return convert(nested)


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Intercepted) else value


def _intercepted(value: Any) -> Any:
    is_array = type(value) is np.ndarray or isinstance(value, np.floating)
    return np.asarray(value).view(_Intercepted) if is_array else value


def _call(name: str, function: Callable[..., Any], args: Any, options: Mapping[str, Any]) -> Any:
    args, options = _converted((args, dict(options)), _plain)
    if options.get("out") is None:
        result = _HANDLER.get()(name, lambda operands: function(*operands, **options), args)
    else:  # It may overwrite an operand, so it cannot be done twice.
        result = function(*args, **options)
        if isinstance(result, np.ndarray) and options.get("where", True) is True:
            result[...] = _HANDLER.get()(name, lambda _: result, ())
    return _converted(result, _intercepted)


class _Intercepted(np.ndarray[Any, Any]):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call(name, getattr(ufunc, method), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _call(function.__name__, function, args, options)

    def astype(self, *args: Any, **options: Any) -> Any:
        return _call("astype", np.ndarray.astype, (self, *args), options)

    def dot(self, *args: Any, **options: Any) -> Any:
        return np.dot(self, *args, **options)

    def var(self, *args: Any, **options: Any) -> Any:
        return np.var(self, *args, **options)

    def std(self, *args: Any, **options: Any) -> Any:
        return np.std(self, *args, **options)


def _make(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return _converted(function(*args, **options), _intercepted)


def _make_rounded(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return _call(function.__name__, function, args, options)


@dataclass(frozen=True)
class _Grid:
    """Stands for `np.mgrid` or `np.ogrid`."""

    grid: Any

    def __getitem__(self, key: Any) -> Any:
        return _make(self.grid.__getitem__, key)


# A kernel also rounds what it computes from no input at all, such as an angle or a coordinate.
_EXACT_MAKERS = (*MAKERS, *CONVERTERS, "full", "indices")
_RANGES = ("arange", "linspace", "logspace", "geomspace")
_NUMPY = Overlay(
    np,
    {
        **{name: partial(_make, getattr(np, name)) for name in _EXACT_MAKERS},
        **{name: partial(_make_rounded, getattr(np, name)) for name in _RANGES},
        **{name: _Grid(getattr(np, name)) for name in ("mgrid", "ogrid")},
    },
)


def _import_intercepted(*args: Any, **options: Any) -> Any:
    module = __import__(*args, **options)
    return _NUMPY if module is np else module


def _step(result: Any) -> Any:
    return _HANDLER.get().scalar(result) if isinstance(result, float) else result


class InterceptedNumpy(NumpyArrays):
    step = staticmethod(_step)
    importer = staticmethod(_import_intercepted)

    def __init__(self, handler: Handler) -> None:
        _HANDLER.set(handler)

    @property
    def modules(self) -> Mapping[str, Any]:
        return {**super().modules, "np": _NUMPY}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        before = _HANDLER.set(Handler())
        try:
            yield
        finally:
            _HANDLER.reset(before)

    def argument(self, name: str, array: Array) -> Any:
        return _intercepted(array)


class InterceptedTorch(TorchArrays):
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    @contextlib.contextmanager
    def running(self, seed: int) -> Iterator[None]:
        with super().running(seed), torch_mode(self._dispatch):
            yield

    def _dispatch(self, op: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """The handler sees tensors of f64 or complex128 as NumPy arrays, and all else as it is."""
        import torch

        if op.is_view or op._schema.is_mutable:
            return op(*args, **options)

        def to_numpy(value: Any) -> Any:
            is_wide = torch.is_tensor(value) and value.dtype in (torch.float64, torch.complex128)
            return value.numpy(force=True) if is_wide else value

        def to_torch(value: Any) -> Any:
            return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

        def compute(operands: Sequence[Any]) -> Any:
            return _converted(op(*_converted(list(operands), to_torch), **options), to_numpy)

        name = op.overloadpacket.__name__
        return _converted(self._handler(name, compute, _converted(list(args), to_numpy)), to_torch)


def torch_mode(dispatch: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]) -> Any:
    """Return a context in which `dispatch` does each of torch's operations."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), options: Mapping[str, Any] | None = None
        ) -> Any:
            return dispatch(op, args, options or {})

    return Mode()
