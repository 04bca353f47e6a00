"""Entries on disk. Each is written aside and renamed into place, so there are no locks."""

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
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun, NewerFormat
from kbuild.base.files import replace_file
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
from kbuild.build.toolchain.locate import CompilerMemo
from kbuild.plan.artifact import Artifact
from kbuild.recipe.model import Project

_ABANDONED_AFTER_S = 3600
_TRIMMED_SHARE = 0.9  # of the limit, so that the next builds need not trim again
# For this machine alone: the CPU device's code, templates' text, and digests of plans.
_DERIVED = ("host", "rendered", "planned")
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# The artifact cache of kbuild.\n"


@dataclass(frozen=True)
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
            return (self.path / name).read_bytes()
        except OSError as error:
            raise DamagedEntry(f"{name} cannot be read: {error.strerror}") from None

    def manifest(self) -> Manifest:
        return decode_manifest(self._bytes(MANIFEST), self.key)

    def files(self) -> dict[str, bytes]:
        return {name: self._bytes(name) for name in FILES}

    def read(self) -> Artifact:
        """The artifact, after checking every byte of it."""
        return decode(self.manifest(), {name: self._bytes(name) for name in (SOURCE, PTX, CUBIN)})

    def is_newer(self) -> bool:
        try:
            self.manifest()
        except (DamagedEntry, NewerFormat) as error:
            return isinstance(error, NewerFormat)
        return False

    def damage(self) -> str:
        """What is wrong with this entry, if anything."""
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
        with contextlib.suppress(OSError):  # a read-only cache still serves hits
            os.utime(self.path)


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def choose(cls, option: Path | None, project: Project) -> Cache:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        chosen = (
            option or os.environ.get("KBUILD_CACHE_DIR") or project.cache or Path(home, "kbuild")
        )
        return cls(Path(os.path.abspath(os.path.expanduser(chosen))))

    @property
    def _base(self) -> Path:
        return self.root / f"v{FORMAT}"

    @property
    def memo(self) -> CompilerMemo:
        return CompilerMemo(self._base / "compilers")

    def tuning(self, recipe: str) -> Path:
        """The folder of a recipe's measurements. Only a GPU can redo them, so none is pruned."""
        return self._base / "tuning" / recipe

    def verdicts(self, recipe: str) -> Path:
        return self._base / "verdicts" / recipe

    def entry(self, recipe: str, key: str) -> CacheEntry:
        return CacheEntry(self._base / "artifacts" / recipe / key)

    def entries(self, recipe: str | None = None) -> list[CacheEntry]:
        top = self._base / "artifacts"
        folders = [top / recipe] if recipe else sorted(top.glob("*"))
        paths = [path for folder in folders for path in sorted(folder.glob("*"))]
        return [CacheEntry(path) for path in paths if re.fullmatch("[0-9a-f]{64}", path.name)]

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A private folder on the cache's file system, removed afterwards."""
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
                    return self._count(sum(map(len, files.values())))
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
        """One of the _DERIVED, if it is here and intact."""
        path = self._base / kind / key
        try:
            data = path.read_bytes()
        except OSError:
            return None
        CacheEntry(path).mark_used()
        return (
            data[:-32] if hashlib.sha256(key.encode() + data[:-32]).digest() == data[-32:] else None
        )

    def write_derived(self, kind: str, key: str, data: bytes) -> None:
        with contextlib.suppress(CannotRun), self.staging() as folder:  # it can be built again
            (folder / key).write_bytes(data + hashlib.sha256(key.encode() + data).digest())
            (self._base / kind).mkdir(exist_ok=True)
            (folder / key).replace(self._base / kind / key)
            self._count(len(data) + 32)

    def _count(self, nbytes: int) -> None:
        """Add to a tally that is never under the size, so that `trim` seldom has to look."""
        with contextlib.suppress(OSError):  # with no tally, `trim` looks, and starts one
            tally = os.open(self._base / "size", os.O_WRONLY | os.O_APPEND)
            try:
                os.write(tally, b"%d\n" % nbytes)
            finally:
                os.close(tally)

    def trim(self, limit: int, keep: Container[CacheEntry]) -> None:
        """Drop the least recently used. A running build holds in memory all that it has read."""
        with contextlib.suppress(OSError, ValueError):
            if sum(map(int, (self._base / "size").read_bytes().split())) <= limit:
                return
        derived = [CacheEntry(path) for kind in _DERIVED for path in (self._base / kind).glob("*")]
        sizes = {entry: entry.size() for entry in (*self.entries(), *derived)}
        total = sum(sizes.values())
        goal = total if total <= limit else _TRIMMED_SHARE * limit
        with contextlib.suppress(CannotRun):
            for entry in sorted(sizes, key=CacheEntry.last_used):
                if total > goal and entry not in keep and not entry.is_newer():
                    self.remove(entry)
                    total -= sizes[entry]
            replace_file(self._base / "size", b"%d\n" % total)

    def sweep(self, cutoff: float) -> None:
        """Remove what killed processes left half written, and _DERIVED unused since `cutoff`."""
        for path in (path for kind in _DERIVED for path in (self._base / kind).glob("*")):
            if CacheEntry(path).last_used() <= cutoff:
                path.unlink(missing_ok=True)
        for folder in (self._base / "tmp").glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(folder)
