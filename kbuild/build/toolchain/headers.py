"""Find every header that a source reaches, and lay the user's out under fixed names.

The compiler is shown only this copy. So it cannot read a header that the cache key lacks, an edit
during the build cannot slip in, and no path of this machine reaches the artifact. Conditions are
ignored: an `#include` counts even where `#if` skips it, which can only cost a rebuild.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from kbuild.base.files import plain_newlines, read_bytes

MAIN = "src/kbuild_unit.cu"
REDEFINED = "kbuild: the recipe defines "

_GAP = rb"(?:[ \t]|/\*.*?\*/)*"
_INCLUDE = re.compile(
    rb"#"
    + _GAP
    + rb"(include_next|include|import)\b"
    + _GAP
    + rb"(?:\"([^\"\n]+)\"|<([^>\n]+)>|(\w))"
)
_HAS_INCLUDE = re.compile(rb"__has_(include)(?:_next)?\s*\(\s*(?:\"([^\"\n]+)\"|<([^>\n]+)>|(\w))")
_HEADER_SUFFIXES = (
    ".h",
    ".hh",
    ".hpp",
    ".hxx",
    ".cuh",
    ".cu",
    ".inc",
    ".inl",
    ".ipp",
    ".def",
    ".tcc",
)


@dataclass(frozen=True)
class Macros:
    defines: Mapping[str, str]
    overrides: Sequence[str] = ()  # those whose definitions in the source are dropped


@dataclass(frozen=True)
class SourceTree:
    """The files of one compile, by their paths in the build folder."""

    files: Mapping[str, bytes]
    links: Mapping[str, str]  # short plain names for folders, whatever the real ones are called
    include: tuple[str, ...]
    origins: Mapping[str, Path]  # where each header came from
    digests: Mapping[str, str]  # of each header that is not copied, or of the toolkit's together
    outside: Mapping[str, str]  # the digest of each of those, by its path on this machine

    def write(self, folder: Path) -> None:
        for link, target in self.links.items():
            (folder / target).mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(target)
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


@lru_cache(256)
def _directives(data: bytes) -> Sequence[tuple[str, bool]]:
    """Each name that `data` includes, and whether it is quoted. A macro's name is empty."""
    data = re.sub(rb"\\\r?\n", b"", data)
    found = []
    for match in (*_INCLUDE.finditer(data), *_HAS_INCLUDE.finditer(data)):
        before = data[data.rfind(b"\n", 0, match.start()) + 1 : match.start()].strip()
        if match.re is _HAS_INCLUDE or not before or before.endswith(b"*/"):
            found.append((os.fsdecode(match[2] or match[3] or b""), bool(match[2])))
    return found


def _read(path: str) -> bytes:
    """One of the user's. Its line ends are no part of a key."""
    return plain_newlines(read_bytes(Path(path)))


def header_digests(path: Path) -> list[str]:
    """As one of the toolkit's, and as one of the user's."""
    return [hashlib.sha256(data).hexdigest() for data in (read_bytes(path), _read(str(path)))]


@dataclass
class SystemHeaders:
    """The compiler's own headers. They are hashed where they are, once for each command."""

    folders: Sequence[Path]
    _files: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    _matches: dict[str, list[str]] = field(default_factory=dict)

    def find(self, name: str) -> list[str]:
        """Every match, not just the first, for the sake of `#include_next`."""
        if name not in self._matches:
            paths = (os.path.normpath(os.path.join(folder, name)) for folder in self.folders)
            self._matches[name] = [path for path in paths if os.path.isfile(path)]
        return self._matches[name]

    def read(self, path: str) -> tuple[str, list[str]]:
        """The digest of a header, and the names that it includes."""
        if path not in self._files:
            data = read_bytes(Path(path))
            names = []
            for name, quoted in _directives(data):
                beside = os.path.normpath(os.path.join(os.path.dirname(path), name))
                names.append(beside if quoted and os.path.isfile(beside) else name)
            self._files[path] = hashlib.sha256(data).hexdigest(), list(filter(None, names))
        return self._files[path]


class _Scan:
    """Follows includes. Root 0 is the source's folder, and the rest are the include folders."""

    def __init__(self, roots: Sequence[Path], system: SystemHeaders) -> None:
        self.roots = [str(root) for root in roots]
        self.system = system
        self.contents: dict[str, bytes] = {}
        self.members: dict[int, set[str]] = {0: set()}
        self.searched: set[int] = set()  # the include folders that supplied a header
        self.fixed: dict[str, str] = {}  # headers named by an absolute path
        self.system_digests: dict[str, str] = {}
        self.system_names: set[str] = set()
        self._pending: list[tuple[bytes, str, int | None]] = []

    def run(self, data: bytes, implicit: Sequence[str]) -> None:
        self._pending.append((data, self.roots[0], 0))
        self._follow_system(implicit)
        while self._pending:
            data, folder, root = self._pending.pop()
            for name, quoted in _directives(data):
                if not name:
                    self._take_everything(folder, root)
                elif os.path.isabs(name):
                    self._take(name, None)
                elif quoted and os.path.isfile(beside := os.path.join(folder, name)):
                    self._take(beside, root)
                elif (
                    not self._search(name, every=b"include_next" in data) or b"include_next" in data
                ):
                    self.system_names.add(name)
                    self._follow_system([name])

    def _search(self, name: str, every: bool = False) -> bool:
        found = False
        for root in range(1, len(self.roots)):
            if (every or not found) and os.path.isfile(
                path := os.path.join(self.roots[root], name)
            ):
                self.searched.add(root)
                self._take(path, root)
                found = True
        return found

    def _take(self, spelled: str, root: int | None) -> None:
        path = os.path.normpath(spelled)
        if root is None:
            if path in self.fixed or not os.path.isfile(spelled):
                return
            data = _read(spelled)
            self.fixed[path] = hashlib.sha256(data).hexdigest()
        elif path in self.members.setdefault(root, set()):
            return
        else:
            self.members[root].add(path)
            data = self.contents.setdefault(path, _read(spelled))
        self._pending.append((data, os.path.dirname(spelled), root))

    def _take_everything(self, folder: str, root: int | None) -> None:
        """A macro names the header, so it may be any in the folders that are searched."""
        self.searched.update(range(1, len(self.roots)))
        for owner, top in [(root, folder), *list(enumerate(self.roots))[1:]]:
            for path in _headers_below(top):
                self._take(path, owner)

    def _follow_system(self, names: Sequence[str]) -> None:
        pending = list(names)
        seen = set(pending)
        while pending:
            name = pending.pop()
            if not os.path.isabs(name):
                self._search(name)  # a user's folder can stand in for part of the toolkit
            for path in self.system.find(name):
                if path not in self.system_digests:
                    self.system_digests[path], included = self.system.read(path)
                    pending += set(included) - seen
                    seen.update(included)


def _headers_below(top: str) -> Iterator[str]:
    for folder, children, files in os.walk(top):
        if "CACHEDIR.TAG" in files or "pyvenv.cfg" in files:
            children.clear()
            continue
        children[:] = sorted(child for child in children if not child.startswith("."))
        yield from (os.path.join(folder, f) for f in sorted(files) if f.endswith(_HEADER_SUFFIXES))


def _groups(scan: _Scan) -> list[list[int]]:
    """The roots in use. Those that share a file go together, for the sake of `#pragma once`."""
    groups: list[list[int]] = []
    for root in sorted(scan.members.keys() | scan.searched):
        files = scan.members.setdefault(root, set())
        linked = [g for g in groups if any(files & scan.members[other] for other in g)]
        groups = [g for g in groups if g not in linked] + [sorted(sum(linked, [root]))]
    return sorted(groups)


def c_string(text: str) -> str:
    return (
        '"'
        + "".join(
            chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}"
            for b in os.fsencode(text)
        )
        + '"'
    )


def _guard(data: bytes, label: str, macros: Macros, system_names: set[str]) -> bytes:
    """Number the lines under `label`, and keep the recipe's macros safe and out of harm's way.

    A directive that would redefine one becomes an `#error`, which fires only if it is reached.
    They are hidden from the toolkit's headers, which use names such as T and BLOCK_THREADS.
    """
    lines, defines = [f"#line 1 {c_string(label)}".encode()], macros.defines
    if not defines:
        return lines[0] + b"\n" + data
    redefinition = re.compile(
        rb"\s*#\s*(?:define|undef)\s+(" + "|".join(defines).encode() + rb")\b"
    )
    hide = "".join(f"#undef {name}\n" for name in defines).encode()
    restore = "".join(f"#define {name} {text}\n" for name, text in defines.items()).encode()
    in_comment = False
    for number, line in enumerate(data.split(b"\n"), 1):
        code = line.partition(b"//")[0]
        was_in_comment = in_comment
        in_comment = code.rfind(b"/*") > code.rfind(b"*/") or (in_comment and b"*/" not in line)
        if was_in_comment:
            lines.append(line)
        elif match := redefinition.match(line):
            tail = b" /*" if in_comment else b" \\" if line.rstrip().endswith(b"\\") else b""
            is_dropped = match[1].decode() in macros.overrides
            head = b"#define KBUILD_DROPPED_%s_%d" % (match[1], number) if is_dropped else b""
            lines.append((head or b"#error " + REDEFINED.encode() + match[1]) + tail)
        elif (
            not in_comment
            and any(name in system_names for name, _ in _directives(line))
            and _INCLUDE.search(line)
        ):
            lines.append(b"%s#line %d\n%s\n%s#line %d" % (hide, number, line, restore, number + 1))
        elif (
            re.match(rb"\s*#\s*(else|elif|endif)\b", line)
            and not in_comment
            and not line.rstrip().endswith(b"\\")
        ):
            lines.append(b"%s\n#line %d" % (line, number + 1))  # a skipped branch skips its #line
        else:
            lines.append(line)
    return b"\n".join(lines)


def gather(
    parts: Sequence[tuple[str, str, bool]],
    roots: Sequence[Path],
    system: SystemHeaders,
    implicit: Sequence[str],
    macros: Macros,
) -> SourceTree:
    """The tree of a source made of `parts`: each a label, its text, and whether a user wrote it."""
    scan = _Scan(roots, system)
    scan.run("\n".join(text for _, text, _ in parts).encode(), implicit)
    files, links, origins = {}, {}, {}
    for number, group in enumerate(_groups(scan)):
        paths = sorted(set().union(*(scan.members[root] for root in group)))
        top = os.path.commonpath(
            [*(scan.roots[root] for root in group), *map(os.path.dirname, paths)]
        )

        def staged(path: str, top: str = top, number: int = number) -> str:
            return os.path.normpath(f"tree{number}/{path.removeprefix(top)}")

        for root in group:
            links[f"include{sorted(scan.searched).index(root)}" if root else "src"] = staged(
                scan.roots[root]
            )
        for path in paths:
            files[staged(path)] = _guard(
                scan.contents[path], staged(path), macros, scan.system_names
            )
            origins[staged(path)] = Path(path)
    files[MAIN] = b"\n".join(
        _guard(text.encode(), label, macros if is_users else Macros({}), scan.system_names)
        for label, text, is_users in parts
    )
    together = hashlib.sha256("".join(sorted(set(scan.system_digests.values()))).encode())
    digests = {
        f"{os.path.basename(path)} ({n})": d
        for n, (path, d) in enumerate(sorted(scan.fixed.items()), 1)
    }
    digests["the toolkit's headers"] = together.hexdigest()
    include = tuple(f"include{index}" for index in range(len(scan.searched)))
    return SourceTree(files, links, include, origins, digests, scan.system_digests | scan.fixed)
