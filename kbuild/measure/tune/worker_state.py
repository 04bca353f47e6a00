"""An object that stays in a GPU's process from one call to the next, such as timing buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from kbuild.base.worker import WorkerDied
from kbuild.device.protocol import DeviceLost, TimingDevice
from kbuild.device.worker import DeviceWorker


class _Closable(Protocol):
    def close(self) -> None: ...


S = TypeVar("S", bound=_Closable)
P = ParamSpec("P")
R = TypeVar("R")

_STATES: dict[TimingDevice, _Closable] = {}  # in the GPU's process


def _replace_state(device: TimingDevice, make: Callable[[TimingDevice], _Closable] | None) -> None:
    if earlier := _STATES.pop(device, None):
        earlier.close()
    if make:
        _STATES[device] = make(device)


def _call_with_state(
    device: TimingDevice, function: Callable[..., Any], /, *args: object, **kwargs: object
) -> Any:
    return function(_STATES[device], *args, **kwargs)


class WorkerState(Generic[S]):
    """The caller's handle. After a fault the GPU has a new process, and the object is made anew."""

    def __init__(self, worker: DeviceWorker, make: Callable[[TimingDevice], S]) -> None:
        """`make` is pickled, and called in the GPU's process."""
        self._worker = worker
        self._make = make
        self._is_set_up = False

    def set_up(self) -> None:
        if not self._is_set_up:
            self._worker.call(_replace_state, self._make)
            self._is_set_up = True

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Put this around any other call to the same worker, so that a fault in it is noticed."""
        try:
            yield
        except (DeviceLost, WorkerDied):
            self._is_set_up = False
            raise

    def call(
        self, function: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `function(state, ...)` in the GPU's process."""
        self.set_up()
        with self.in_use():
            result: R = self._worker.call(_call_with_state, function, *args, **kwargs)
        return result

    def end_process(self) -> None:
        """Call this after a fault that a function has returned, and not raised."""
        self._is_set_up = False
        self._worker.close()

    def take_down(self) -> None:
        if self._is_set_up:
            self._is_set_up = False
            self._worker.call(_replace_state, None)
