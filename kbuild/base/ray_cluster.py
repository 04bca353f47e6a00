"""A Ray cluster: compiles as tasks on its CPUs, and each of its GPUs behind an actor."""

from __future__ import annotations

import hashlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun, KbuildError, UsageError
from kbuild.base.worker import Worker, WorkerDied, WorkerLost

_RETRIES = 3
_PATIENCE_S = 30  # for the cluster to answer, and for a GPU to be free


@cache
def _code_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _attempt(
    code: str, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[bool, Any]:
    """On a node. An error is handed back as a value, since Ray would wrap it."""
    if code != _code_digest():
        message = f"the node {os.uname().nodename} has another version of kbuild"
        return False, CannotRun(message, hint="install the same one on every node")
    try:
        return True, function(*args, **kwargs)
    except KbuildError as error:
        return False, error


def _unwrap(reply: tuple[bool, Any]) -> Any:
    if not reply[0]:
        raise reply[1]
    return reply[1]


class _Host:
    """An actor. The device is in a child of it, so that a fault costs only that child."""

    def __init__(self) -> None:
        self._worker = Worker()

    def call(self, code: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return _attempt(code, self._worker.call, function, *args, **kwargs)

    def close(self) -> None:
        self._worker.close()


class RayCluster:
    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        try:
            import ray
        except ImportError:
            raise CannotRun("--ray needs Ray", hint='pip install "kbuild[ray]"') from None
        _reach(address)
        self._ray = ray
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # its kinds vary with the form of the address
            raise CannotRun(f"cannot use the Ray cluster at {address}: {error}") from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        self._nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self.cores, self.gpus = (
            sum(int(node.get(kind, 0)) for node in self._nodes.values()) for kind in ("CPU", "GPU")
        )
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(
            _attempt
        )

    def run(self, function: Callable[..., Any], *args: object) -> Any:
        """On any CPU. Ray starts it again if its worker or its node dies."""
        task = self._task.remote(_code_digest(), function, *args)
        try:
            while not self._ray.wait([task], timeout=_PATIENCE_S)[0]:
                if not self._ray.cluster_resources().get("CPU"):
                    raise CannotRun("the Ray cluster has no CPU left")
            return _unwrap(self._ray.get(task))
        except self._ray.exceptions.RayError as error:
            raise CannotRun(f"Ray could not finish a compile: {_gist(error)}") from None

    def workers(self, on_gpus: bool) -> list[RayWorker]:
        """One for each GPU, or else for each node that has CPUs."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        places: list[dict[str, object]] = [{"num_gpus": 1}] * self.gpus
        if not on_gpus:
            nodes = (name for name, resources in self._nodes.items() if "CPU" in resources)
            # Ray puts an actor that needs no resource anywhere, unless it is pinned.
            places = [{"scheduling_strategy": OnNode(name, soft=False)} for name in nodes]
        return [RayWorker(self._ray, self._ray.remote(num_cpus=0, **p)(_Host)) for p in places]

    def close(self) -> None:
        self._ray.shutdown()


def _reach(address: str) -> None:
    """Ray itself tries an address that is wrong for minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        hint = "write HOST:PORT, ray://HOST:PORT or auto"
        raise UsageError(f"`{address}` is not a Ray cluster's address", hint=hint)
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_S).close()
    except (OSError, UnicodeError) as error:
        raise CannotRun(f"cannot reach the Ray cluster at {address}: {error}") from None


def _gist(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1]


class RayWorker:
    """As a `Worker`, on a node. Ray gives its GPU to no other while it lives."""

    def __init__(self, ray: Any, kind: Any) -> None:
        self._ray, self._kind, self._actor = ray, kind, None

    def prepare(self, function: Callable[..., object], *args: object) -> None:
        self._actor = self._actor or self._kind.remote()

    def _started(self) -> Any:
        self._actor = actor = self._actor or self._kind.remote()
        if not self._ray.wait([actor.__ray_ready__.remote()], timeout=_PATIENCE_S)[0]:
            self.kill()
            raise CannotRun(f"the Ray cluster had no device free for {_PATIENCE_S} s")
        return actor

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            reply = self._started().call.remote(_code_digest(), function, args, kwargs)
            return _unwrap(self._ray.get(reply))
        except self._ray.exceptions.RayError as error:
            self.kill()
            raise WorkerLost(_gist(error)) from None
        except WorkerDied as death:
            if death.was_killed:  # from outside, which says nothing of the kernel
                raise WorkerLost(death.message) from None
            raise

    def close(self) -> None:
        """End the child. The actor keeps its GPU."""
        if self._actor:
            self._actor.close.remote()

    def kill(self) -> None:
        actor, self._actor = self._actor, None
        if actor and self._ray.is_initialized():
            self._ray.kill(actor)
