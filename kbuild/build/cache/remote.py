"""A cache that a team shares, through fsspec: a zip for each artifact, and nothing else.

Transfers run in child processes, so that one that hangs can be ended.
"""

from __future__ import annotations

import io
import queue
import threading
import uuid
import weakref
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

from kbuild.base.errors import CannotRun, KbuildError, NewerFormat, with_type
from kbuild.base.worker import Worker
from kbuild.build.cache.manifest import (
    FILES,
    FORMAT,
    MANIFEST,
    DamagedEntry,
    decode,
    decode_manifest,
)
from kbuild.plan.artifact import Artifact
from kbuild.recipe.model import RemoteCacheSettings

MOST_BYTES = 256 << 20  # of an entry, packed or unpacked
_MOST_AT_ONCE = 8
# What to install for a kind of URL, where fsspec alone is not enough.
_PACKAGES = {
    "s3": "kbuild[s3]",
    "s3a": "kbuild[s3]",
    "http": "fsspec[http]",
    "https": "fsspec[http]",
}


def _locate(settings: RemoteCacheSettings, key: str) -> tuple[Any, str]:
    """Return the fsspec file system, and the path in it of the entry `key`."""
    try:
        from fsspec.core import url_to_fs

        system, top = url_to_fs(settings.url, **settings.options)
    except ImportError as error:
        package = _PACKAGES.get(settings.url.partition(":")[0], "kbuild[remote]")
        raise CannotRun(f'{error}: pip install "{package}"') from None
    return system, f"{top.rstrip('/')}/v{FORMAT}/{key[:2]}/{key}.zip"


def _with_plain_errors(work: Callable[..., Any], *args: object) -> Any:
    try:
        return work(*args)
    except KbuildError:
        raise
    except Exception as error:  # each file system has its own kinds
        raise CannotRun(" ".join(with_type(error).split())[:300]) from None


def _download(settings: RemoteCacheSettings, key: str) -> bytes | None:
    system, path = _locate(settings, key)
    try:
        with system.open(path, "rb") as file:
            return bytes(file.read(MOST_BYTES + 1))
    except FileNotFoundError:
        if system.async_impl:
            _confirm_miss(system, path)
        elif "file" in system.protocol and not settings.write:
            # This raises if the whole folder is missing, as when it is not mounted.
            system.info(system._strip_protocol(settings.url))
        return None


def _confirm_miss(system: Any, path: str) -> None:
    """Raise unless the server says that just this entry is missing.

    `open` raises FileNotFoundError for any HTTP error, and for a missing bucket. A GET tells which.
    """
    try:
        system.cat_file(path, start=0, end=1)
    except FileNotFoundError as error:
        answer = getattr(error.__cause__, "response", None)  # botocore's
        if isinstance(answer, dict) and answer.get("Error", {}).get("Code") == "NoSuchBucket":
            raise CannotRun("the bucket does not exist") from None


def _upload(settings: RemoteCacheSettings, key: str, data: bytes) -> None:
    system, path = _locate(settings, key)
    if system.async_impl:  # an object store, where a write is whole or absent
        system.pipe_file(path, data)
        return
    system.makedirs(path.rpartition("/")[0], exist_ok=True)
    temporary = f"{path}.{uuid.uuid4().hex}"
    system.pipe_file(temporary, data)
    system.mv(temporary, path)


def _bundle(files: Mapping[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name in FILES:
            bundle.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def unbundle(data: bytes, key: str) -> tuple[dict[str, bytes], Artifact]:
    """Unzip and check an entry. Only its own files are read, whatever else the archive holds."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as bundle:
            if max(len(data), sum(bundle.getinfo(name).file_size for name in FILES)) > MOST_BYTES:
                raise ValueError
            files = {name: bundle.open(name).read(MOST_BYTES) for name in FILES}
    except Exception:  # zipfile has many kinds for a damaged archive
        raise DamagedEntry("it cannot be unpacked") from None
    return files, decode(decode_manifest(files[MANIFEST], key), files)


def _close_all(workers: list[Worker]) -> None:
    for worker in workers:
        worker.close()


class RemoteCache:
    """A failure of the remote cache costs one warning, and the caller then builds locally."""

    def __init__(self, settings: RemoteCacheSettings, warn: Callable[[str], None]) -> None:
        self.settings = settings
        self.problem = ""  # the first thing that went wrong
        self._warn = warn
        self._is_down = False
        self._can_write = settings.write
        self._newer_keys: set[str] = set()  # of entries that a later kbuild wrote
        self._lock = threading.Lock()
        workers = [Worker() for _ in range(_MOST_AT_ONCE)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in workers:
            self._idle.put(worker)
        weakref.finalize(self, _close_all, workers)

    def _complain(self, problem: str, then: str = "; building here") -> None:
        with self._lock:
            if not self.problem:
                self.problem = f"the remote cache {self.settings} {problem}"
                self._warn(self.problem + then)

    def _transfer(self, work: Callable[..., Any], *args: object) -> Any:
        """Run `work` in a worker, and kill the worker if it takes longer than the timeout."""
        worker = self._idle.get()
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            worker.kill()

        timer = threading.Timer(self.settings.timeout, give_up)
        timer.daemon = True
        try:
            if self._is_down:
                return None
            timer.start()
            return worker.call(_with_plain_errors, work, self.settings, *args)
        except KbuildError as error:
            late = f"it did not answer within {self.settings.timeout:g} s"
            raise CannotRun(late if is_late.is_set() else error.message) from None
        finally:
            timer.cancel()
            self._idle.put(worker)

    def fetch(self, key: str) -> tuple[dict[str, bytes], Artifact] | None:
        try:
            data = self._transfer(_download, key)
            return None if data is None else unbundle(data, key)
        except NewerFormat as error:
            self._newer_keys.add(key)
            self._complain(f"has an entry that is left alone: {error.message}")
        except DamagedEntry as damage:
            self._complain(f"has a damaged entry ({key[:12]}: {damage})")
        except CannotRun as error:
            self._is_down = True
            self._complain(f"cannot be read ({error.message})")
        return None

    def store(self, key: str, files: Mapping[str, bytes]) -> bool:
        if self._can_write and not self._is_down and key not in self._newer_keys:
            try:
                self._transfer(_upload, key, _bundle(files))
                return not self._is_down
            except CannotRun as error:
                self._can_write = False
                self._complain(f"cannot be written ({error.message})", then="")
        return False
