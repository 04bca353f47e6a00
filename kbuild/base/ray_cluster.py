"""Use a Ray cluster: compiles run as tasks on its CPUs, and an actor serves each of its GPUs."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun, KbuildError, UsageError
from kbuild.base.worker import Worker, WorkerDied, WorkerLost

_RETRIES = 3
_TIMEOUT_S = 30  # for the cluster to answer, and for a GPU to be free


@cache
def _code_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _request(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[str, bytes]:
    """Return the arguments of `_attempt`. Calls and replies pass through Ray only as bytes.

    Ray Client's server would otherwise unpickle them, and so import kbuild on several threads at
    once. An error there ends its connection, and leaves the call waiting.
    """
    return _code_digest(), pickle.dumps((function, args, kwargs))


def _attempt(code: str, call: bytes, worker: Worker | None = None) -> bytes:
    """Make a call on a node whose kbuild has the digest `code`, in its `worker` if it has one.

    The reply is (True, its result) or (False, its error), since Ray would wrap a raised error.
    """
    try:
        if code != _code_digest():
            message = f"the node {os.uname().nodename} has another version of kbuild"
            raise CannotRun(message, hint="install the same one on every node")
        function, args, kwargs = pickle.loads(call)
        result = worker.call(function, *args, **kwargs) if worker else function(*args, **kwargs)
    except KbuildError as error:
        return pickle.dumps((False, error))
    return pickle.dumps((True, result))


def _unwrap(reply: bytes) -> Any:
    returned, value = pickle.loads(reply)
    if not returned:
        raise value
    return value


class _DeviceActor:
    """A Ray actor that opens its device in a child process, so that a fault ends only the child."""

    def __init__(self) -> None:
        self._worker = Worker()

    def call(self, code: str, call: bytes) -> bytes:
        return _attempt(code, call, self._worker)

    def close(self) -> None:
        self._worker.close()


class RayCluster:
    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        # Otherwise a call after the connection is lost would start a cluster on this machine.
        os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        try:
            import ray
        except ImportError:
            raise CannotRun("--ray needs Ray", hint='pip install "kbuild[ray]"') from None
        if address.startswith("ray://") and not importlib.util.find_spec("grpc"):
            message = "a ray:// address needs Ray Client, here and on the head node"
            raise CannotRun(message, hint='pip install "ray[client]"')
        _require_reachable(address)
        self._ray = ray
        handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it, so it is put back below.
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # its kinds vary with the form of the address
            message = f"cannot use the Ray cluster at {address}: {error}"
            raise CannotRun(message, hint=_client_hint(address)) from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        self._nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self.cores = sum(int(node.get("CPU", 0)) for node in self._nodes.values())
        self.gpus = sum(int(node.get("GPU", 0)) for node in self._nodes.values())
        as_task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")
        self._task = as_task(_attempt)

    def run(self, function: Callable[..., Any], *args: object) -> Any:
        """Call `function` on any CPU. Ray starts it again if its worker or its node dies."""
        try:
            with _while_connected(self._ray):
                task = self._task.remote(*_request(function, *args))
                while not self._ray.wait([task], timeout=_TIMEOUT_S)[0]:
                    if not self._ray.cluster_resources().get("CPU"):
                        raise CannotRun("the Ray cluster has no CPU left")
                reply = self._ray.get(task)
            return _unwrap(reply)
        except self._ray.exceptions.RayError as error:
            raise CannotRun(f"Ray could not finish a compile: {_last_line(error)}") from None

    def workers(self, on_gpus: bool) -> list[RayWorker]:
        """Return a worker for each GPU, or else for each node that has CPUs."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        places: list[dict[str, object]] = [{"num_gpus": 1}] * self.gpus
        if not on_gpus:
            nodes = (name for name, resources in self._nodes.items() if "CPU" in resources)
            # Ray puts an actor that needs no resource anywhere, unless it is pinned.
            places = [{"scheduling_strategy": OnNode(name, soft=False)} for name in nodes]
        return [
            RayWorker(self._ray, self._ray.remote(num_cpus=0, **p)(_DeviceActor)) for p in places
        ]

    def close(self) -> None:
        self._ray.shutdown()


def _client_hint(address: str) -> str:
    if not address.startswith("ray://"):
        return ""
    return "the head node serves ray:// only if it has ray[client], by default on port 10001"


def _require_reachable(address: str) -> None:
    """Fail quickly if nothing listens at `address`. Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        hint = "write HOST:PORT, ray://HOST:PORT or auto"
        raise UsageError(f"`{address}` is not a Ray cluster's address", hint=hint)
    try:
        socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        message = f"cannot reach the Ray cluster at {address}: {error}"
        raise CannotRun(message, hint=_client_hint(address)) from None


@contextlib.contextmanager
def _while_connected(ray: Any) -> Iterator[None]:
    """Once the head node is gone, Ray Client raises ConnectionError, and then a bare Exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ConnectionError) or not ray.is_initialized():
            raise CannotRun("the connection to the Ray cluster is lost") from None
        raise


def _last_line(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1]


class RayWorker:
    """A `Worker` on a Ray node. Ray gives its GPU to nobody else while its actor lives."""

    def __init__(self, ray: Any, actor_class: Any) -> None:
        self._ray = ray
        self._actor_class = actor_class
        self._actor: Any = None

    def prepare(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(CannotRun), _while_connected(self._ray):  # `call` reports it
            self._actor = self._actor or self._actor_class.remote()

    def _started(self) -> Any:
        self._actor = actor = self._actor or self._actor_class.remote()
        if not self._ray.wait([actor.__ray_ready__.remote()], timeout=_TIMEOUT_S)[0]:
            self.kill()
            raise CannotRun(f"the Ray cluster had no device free for {_TIMEOUT_S} s")
        return actor

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with _while_connected(self._ray):
                task = self._started().call.remote(*_request(function, *args, **kwargs))
                reply = self._ray.get(task)
            return _unwrap(reply)
        except self._ray.exceptions.RayError as error:
            self.kill()
            raise WorkerLost(_last_line(error)) from None
        except WorkerDied as death:
            if death.was_killed:  # It was ended from outside, so the kernel is not at fault.
                raise WorkerLost(death.message) from None
            raise

    def close(self) -> None:
        """End the child. The actor keeps its GPU."""
        if self._actor:
            with contextlib.suppress(CannotRun), _while_connected(self._ray):
                self._actor.close.remote()

    def kill(self) -> None:
        actor, self._actor = self._actor, None
        if actor and self._ray.is_initialized():
            with contextlib.suppress(CannotRun), _while_connected(self._ray):
                self._ray.kill(actor)
