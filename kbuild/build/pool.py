"""Worker processes for compiles, each started only once there is work for it."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import tempfile
import uuid
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from kbuild.base.errors import CannotRun
from kbuild.base.worker import Worker

R = TypeVar("R")


class CompilePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size)
        # The workers build in this folder, so that `close` can remove what a killed one leaves.
        self._folder = os.path.join(tempfile.gettempdir(), f"kbuild-{uuid.uuid4().hex[:12]}")
        with contextlib.suppress(OSError):  # the first compile will report the problem
            os.mkdir(self._folder, 0o700)
        self._workers = [Worker({"TMPDIR": self._folder}) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._running: dict[Hashable, Future[Any]] = {}
        self._is_closed = False

    def submit(self, work: Callable[[Worker], R], key: Hashable = None) -> Future[R]:
        """Run `work` on an idle worker. If work with this `key` is under way, share its future."""
        if running := self._running.get(key):
            return running
        key = object() if key is None else key
        future = self._running[key] = self._threads.submit(self._run, work)
        future.add_done_callback(lambda _: self._running.pop(key, None))
        return future

    def share(self, pieces: Sequence[Callable[[Worker], R]], own: Worker) -> list[R]:
        """Do the pieces of a task that runs on the worker `own`, helped by any idle ones."""
        self._check_is_open()
        offers = [self._threads.submit(self._run, piece) for piece in pieces[1:]]
        results = {}
        for number, piece in enumerate(pieces):
            # Waiting for a piece that has not started could leave every worker waiting.
            if number == 0 or offers[number - 1].cancel():
                self._check_is_open()
                results[number] = piece(own)
        return [results[n] if n in results else offers[n - 1].result() for n in range(len(pieces))]

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise CannotRun("the compile was cancelled")

    def _run(self, work: Callable[[Worker], R]) -> R:
        worker = self._idle.get()
        try:
            self._check_is_open()
            return work(worker)
        finally:
            self._idle.put(worker)

    def drain(self) -> None:
        """Cancel the queued work, and wait for the running work."""
        wait([future for future in list(self._running.values()) if not future.cancel()])

    def close(self) -> None:
        """Cancel the queued work, and kill the running work."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        shutil.rmtree(self._folder, ignore_errors=True)
