"""The cache on disk. An entry is written elsewhere and renamed into place, so it needs no lock."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Container, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from kbuild.base.errors import CannotRun, NewerFormat
from kbuild.base.files import replace_file
from kbuild.base.record import record
from kbuild.build.cache.manifest import (
    CUBIN,
    FILES,
    FORMAT,
    MANIFEST,
    PTX,
    SOURCE,
    DamagedEntry,
    Manifest,
    decode,
    decode_manifest,
)
from kbuild.build.toolchain.memo import CompilerMemo
from kbuild.plan.artifact import Artifact
from kbuild.recipe.model import Project

_ABANDONED_AFTER_S = 3600
_TRIMMED_SHARE = 0.9  # of the limit, so that the next builds need not trim again
# Derived files can be made again, and suit only this machine. They are the CPU device's libraries,
# the text of rendered templates, the digests of plans, and the notes on calls that were checked.
_DERIVED = ("host", "rendered", "planned", "checked")
_CHECKSUM_BYTES = 32  # the SHA-256 that ends a derived file
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# The artifact cache of kbuild.\n"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # quicker than pathlib
        return file.read()


def _mark_used(path: Path | str) -> None:
    with contextlib.suppress(OSError):  # a read-only cache still serves hits
        os.utime(path)


@record
class CacheEntry:
    path: Path

    @property
    def key(self) -> str:
        return self.path.name

    @property
    def recipe(self) -> str:
        return self.path.parent.name

    def _bytes(self, name: str) -> bytes:
        try:
            return _read(f"{self.path}/{name}")
        except OSError as error:
            raise DamagedEntry(f"{name} cannot be read: {error.strerror}") from None

    def manifest(self) -> Manifest:
        return decode_manifest(self._bytes(MANIFEST), self.key)

    def files(self) -> dict[str, bytes]:
        return {name: self._bytes(name) for name in FILES}

    def read(self) -> Artifact:
        """Return the artifact, after checking every byte of it."""
        return decode(self.manifest(), {name: self._bytes(name) for name in (SOURCE, PTX, CUBIN)})

    def is_newer(self) -> bool:
        """Return whether a later kbuild wrote this entry, in a format this one cannot read."""
        try:
            self.manifest()
        except (DamagedEntry, NewerFormat) as error:
            return isinstance(error, NewerFormat)
        return False

    def damage(self) -> str:
        """Describe what is wrong with this entry. Return an empty string if nothing is."""
        try:
            self.read()
        except DamagedEntry as damage:
            return str(damage)
        return ""

    def size(self) -> int:
        with contextlib.suppress(OSError):
            files = self.path.iterdir() if self.path.is_dir() else [self.path]
            return sum(file.stat().st_size for file in files)
        return 0

    def last_used(self) -> float:
        with contextlib.suppress(OSError):
            return self.path.stat().st_mtime
        return 0.0

    def mark_used(self) -> None:
        _mark_used(self.path)


@record
class Cache:
    root: Path

    @classmethod
    def choose(cls, option: Path | None, project: Project) -> Cache:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        chosen = (
            option or os.environ.get("KBUILD_CACHE_DIR") or project.cache or Path(home, "kbuild")
        )
        return cls(Path(os.path.abspath(os.path.expanduser(chosen))))

    @cached_property
    def _base(self) -> Path:
        return self.root / f"v{FORMAT}"

    @property
    def memo(self) -> CompilerMemo:
        return CompilerMemo(self._base / "compilers")

    def tuning(self, recipe: str) -> Path:
        """Return the folder of a recipe's timings. Only a GPU can redo them, so none is pruned."""
        return self._base / "tuning" / recipe

    def verdicts(self, recipe: str) -> Path:
        return self._base / "verdicts" / recipe

    def entry(self, recipe: str, key: str) -> CacheEntry:
        return CacheEntry(self._base.joinpath("artifacts", recipe, key))

    def entries(self, recipe: str | None = None) -> list[CacheEntry]:
        top = self._base / "artifacts"
        folders = [top / recipe] if recipe else sorted(top.glob("*"))
        paths = [path for folder in folders for path in sorted(folder.glob("*"))]
        return [CacheEntry(path) for path in paths if re.fullmatch("[0-9a-f]{64}", path.name)]

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Provide a private folder on the cache's file system, and remove it afterwards."""
        folder = self._base / "tmp" / uuid.uuid4().hex
        try:
            folder.mkdir(parents=True)
            if not (self._base / "CACHEDIR.TAG").exists():
                (self._base / "CACHEDIR.TAG").write_text(_TAG)
            yield folder
        except OSError as error:
            hint = "choose a folder that can be written, with --cache-dir or KBUILD_CACHE_DIR"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                hint = (
                    "free some space (`kbuild cache prune`), or use another disk with --cache-dir"
                )
            raise CannotRun(
                f"cannot write to the cache {self.root}: {error.strerror}", hint=hint
            ) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, entry: CacheEntry, files: Mapping[str, bytes]) -> None:
        with self.staging() as folder:
            fresh = folder / "entry"
            fresh.mkdir()
            for name, data in files.items():
                (fresh / name).write_bytes(data)
            entry.path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                try:
                    fresh.rename(entry.path)
                    self._add_to_tally(sum(map(len, files.values())))
                    return
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                        raise
                if not entry.damage():
                    return  # another process was first, and its bytes are the same
                self.remove(entry)

    def remove(self, entry: CacheEntry) -> None:
        with self.staging() as folder, contextlib.suppress(FileNotFoundError):
            entry.path.rename(folder / "entry")

    def read_derived(self, kind: str, key: str) -> bytes | None:
        """Return the content of a derived file, if it is there and intact."""
        path = f"{self._base}/{kind}/{key}"
        try:
            data = _read(path)
        except OSError:
            return None
        _mark_used(path)
        content, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        return content if _checksum(key, content) == checksum else None

    def write_derived(self, kind: str, key: str, data: bytes) -> None:
        with contextlib.suppress(CannotRun), self.staging() as folder:  # it can be built again
            (folder / key).write_bytes(data + _checksum(key, data))
            (self._base / kind).mkdir(exist_ok=True)
            (folder / key).replace(self._base / kind / key)
            self._add_to_tally(len(data) + _CHECKSUM_BYTES)

    def _add_to_tally(self, nbytes: int) -> None:
        """Keep an upper bound on the cache's size, so that `trim` seldom has to measure it."""
        with contextlib.suppress(OSError):  # If there is no tally, `trim` measures and starts one.
            tally = os.open(self._base / "size", os.O_WRONLY | os.O_APPEND)
            try:
                os.write(tally, b"%d\n" % nbytes)
            finally:
                os.close(tally)

    def trim(self, limit: int, keep: Container[CacheEntry]) -> None:
        """Remove the least recently used entries if the cache is over `limit`.

        That cannot harm a running build, which holds in memory all that it has read.
        """
        with contextlib.suppress(OSError, ValueError):
            if sum(map(int, (self._base / "size").read_bytes().split())) <= limit:
                return
        sizes = {entry: entry.size() for entry in (*self.entries(), *self._derived())}
        total = sum(sizes.values())
        goal = total if total <= limit else _TRIMMED_SHARE * limit
        with contextlib.suppress(CannotRun):
            for entry in sorted(sizes, key=CacheEntry.last_used):
                if total > goal and entry not in keep and not entry.is_newer():
                    self.remove(entry)
                    total -= sizes[entry]
            replace_file(self._base / "size", b"%d\n" % total)

    def _derived(self) -> list[CacheEntry]:
        return [CacheEntry(path) for kind in _DERIVED for path in (self._base / kind).glob("*")]

    def sweep(self, cutoff: float) -> None:
        """Remove derived files unused since `cutoff`, and what killed processes left behind."""
        for derived in self._derived():
            if derived.last_used() <= cutoff:
                derived.path.unlink(missing_ok=True)
        for folder in (self._base / "tmp").glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(folder)
