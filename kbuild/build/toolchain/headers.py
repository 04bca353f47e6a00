"""Find every header that a source reaches through `#include`.

Conditions are ignored: an `#include` counts even where `#if` skips it, which can only cost a
rebuild.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

from kbuild.base.files import plain_newlines, read_bytes
from kbuild.build.toolchain.libraries import (
    TORCH,
    Libraries,
    is_torch_host_core,
    library_of,
    stand_in_includes,
)
from kbuild.recipe.model import Word

_SPACE_OR_COMMENTS = rb"(?:[ \t]|/\*.*?\*/)*"
# The groups are a quoted name, a name in angle brackets, and the start of a macro's name.
_HEADER_NAME = rb"(?:\"([^\"\n]+)\"|<([^>\n]+)>|(\w))"
INCLUDE = re.compile(
    rb"#%b(?:include_next|include|import)\b%b%b"
    % (_SPACE_OR_COMMENTS, _SPACE_OR_COMMENTS, _HEADER_NAME)
)
_HAS_INCLUDE = re.compile(rb"__has_include(?:_next)?\s*\(\s*" + _HEADER_NAME)
_DEFINITION = re.compile(rb"#[ \t]*define[ \t]+\w+((?:\\\n|[^\n])*)")
# A name in quotes or angle brackets, or a bare absolute path, which another macro may quote.
_NAME_IN_DEFINITION = re.compile(rb"\"([^\"\n]+)\"|<([^<>\s]+)>|(?<![\w./)])(/[\w.+@-][\w./+@-]*)")
_HEADER_SUFFIXES = (
    *(".h", ".hh", ".hpp", ".hxx", ".cuh", ".cu"),
    *(".inc", ".inl", ".ipp", ".def", ".tcc"),
)


@lru_cache(2048)  # nvcc includes over 400 headers unasked.
def included_names(data: bytes) -> Sequence[tuple[str, bool]]:
    """Return each name that `data` includes, and whether it is quoted.

    The name is empty where a macro supplies it.
    """
    data = re.sub(rb"\\\r?\n", b"", data)
    matches = list(INCLUDE.finditer(data))
    if b"__has_include" in data:  # This is quicker than the pattern, on a large header.
        matches += _HAS_INCLUDE.finditer(data)
    found = []
    for match in matches:
        line_start = data.rfind(b"\n", 0, match.start()) + 1
        before = data[line_start : match.start()].strip()
        if match.re is _HAS_INCLUDE or not before or before.endswith(b"*/"):
            quoted, bracketed, _ = match.groups()
            found.append((os.fsdecode(quoted or bracketed or b""), bool(quoted)))
    return tuple(found)


def _names_in_definitions(data: bytes) -> Iterator[str]:
    """Yield all that the macros in `data` could give to an `#include`."""
    for definition in _DEFINITION.findall(data):
        for groups in _NAME_IN_DEFINITION.findall(definition):
            yield os.fsdecode(b"".join(groups))


def _read_users_header(path: str) -> bytes:
    """Read a header with plain newlines, so that its line endings do not change the key."""
    return plain_newlines(read_bytes(Path(path)))


def _read_installed_header(path: str, name: str) -> tuple[bytes, list[str]]:
    """Return a header's bytes, and the names that it includes.

    A header that it finds beside itself is named as this one is in `name`, by a path of that form.
    """
    data = read_bytes(Path(path))
    names = []
    for included, quoted in included_names(data):
        if quoted and os.path.isfile(_beside(path, included)):
            names.append(_beside(name, included))
        elif included:
            names.append(included)
    return data, names


def _beside(path: str, name: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(path), name))


def header_digests(path: Path) -> list[str]:
    """Return the digests that `path` has as a toolkit's header, and as a user's."""
    contents = read_bytes(path), _read_users_header(str(path))
    return [hashlib.sha256(data).hexdigest() for data in contents]


class UserHeaders:
    """Reads each of the user's headers once, for configurations that are built together."""

    def __init__(self) -> None:
        self.exists = cache(os.path.isfile)
        self.read = cache(_read_users_header)
        self.scans: dict[object, IncludeScan] = {}  # by all that each depends on


class SystemHeaders:
    """The compiler's own headers. They are hashed where they are, once for each command."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self._files: dict[str, tuple[str, list[str]]] = {}
        self._matches: dict[str, list[str]] = {}
        self._libraries: dict[tuple[str, ...], LibraryHeaders] = {}

    def with_libraries(self, named: Sequence[Word]) -> LibraryHeaders:
        """Return the headers that wheels add to these, for a recipe that names some."""
        key = tuple(word.text for word in named)
        if key not in self._libraries:
            self._libraries[key] = LibraryHeaders(Libraries(named), self)
        return self._libraries[key]

    def find(self, name: str) -> list[str]:
        """Return every header of this name, since `#include_next` reaches more than the first."""
        if name not in self._matches:
            paths = (os.path.normpath(os.path.join(folder, name)) for folder in self.folders)
            self._matches[name] = [path for path in paths if os.path.isfile(path)]
        return self._matches[name]

    def read(self, path: str) -> tuple[str, list[str]]:
        """Return the digest of a header, and the names that it includes."""
        if path not in self._files:
            data, names = _read_installed_header(path, path)
            self._files[path] = hashlib.sha256(data).hexdigest(), names
        return self._files[path]


class LibraryHeaders:
    """The headers of installed wheels, by their names. Each is read once for each command."""

    def __init__(self, libraries: Libraries, system: SystemHeaders) -> None:
        self._libraries = libraries
        self._system = system
        self.read = cache(self._read)
        self.is_given = cache(self._is_given)

    def _read(self, name: str) -> tuple[bytes, list[str]] | None:
        """Return a header and the names that it includes, or None if no wheel is to provide it."""
        path = None if self._system.find(name) else self._libraries.find(name)
        if path is None or ".." in name.split("/"):
            return None
        return _read_installed_header(path, name)

    def _is_given(self, name: str) -> bool:
        """Return whether the compiler is to see a header. It sees none for torch's Tensor."""
        if library_of(name) is not TORCH or name.endswith(".cuh"):
            return self.read(name) is not None
        seen, pending = {name}, [name]
        for each in pending:
            if is_torch_host_core(each):
                return False
            header = self.read(each) if library_of(each) is TORCH else None
            new = [included for included in (header[1] if header else ()) if included not in seen]
            seen.update(new)
            pending += new
        return self.read(name) is not None


class IncludeScan:
    """Follows a source's includes, as the preprocessor would.

    Folders are known by their index in `roots`: 0 is the source's own, and the others are the
    include folders, in the order in which they are searched.
    """

    def __init__(
        self,
        roots: Sequence[Path],
        user: UserHeaders,
        system: SystemHeaders,
        libraries: LibraryHeaders,
        followed: frozenset[str] = frozenset(),
    ) -> None:
        """A path is taken as it is spelled, except through the symbolic links in `followed`."""
        self._followed = followed
        self.escaped: set[str] = set()  # the links to folders that a `..` has led out of
        self.links_of: dict[int, dict[str, str]] = {}  # each followed link below a root
        self.roots = [self._resolve(str(root), None) for root in roots]
        self.user = user
        self.system = system
        self.libraries = libraries
        self.library_files: dict[str, bytes] = {}  # by name
        self.contents: dict[str, bytes] = {}  # of the user's headers, by path
        self.headers_of: dict[int, set[str]] = {0: set()}  # the paths reached from each root
        self.used_roots: set[int] = set()  # the include folders that supplied a header
        self.absolute_digests: dict[str, str] = {}  # of headers named by an absolute path
        self.system_digests: dict[str, str] = {}
        self.system_names: set[str] = set()  # the toolkit's headers that the user's files name
        self._pending: list[tuple[bytes, str, int | None]] = []  # a file's text, folder and root
        self.computed_at: set[tuple[str, int | None]] = set()  # where a macro names a header

    def run(self, source: bytes, definitions: bytes, implicit_headers: Sequence[str]) -> None:
        """`definitions` has a `#define` for each macro that the flags set."""
        self._pending.append((source, self.roots[0], 0))
        self._follow_system(implicit_headers)
        texts = [definitions]
        while self._pending:
            data, folder, root = self._pending.pop()
            texts.append(data)
            has_include_next = b"include_next" in data
            for name, quoted in included_names(data):
                if not name:
                    self.computed_at.add((folder, root))
                    self._add_every_header(folder, root)
                else:
                    self._include(name, folder if quoted else "", root, has_include_next)
            if self.computed_at and not self._pending:
                self._add_defined_headers(texts)

    def _include(self, name: str, folder: str, root: int | None, every: bool = False) -> None:
        """`folder` is searched first, unless it is empty."""
        if os.path.isabs(name):
            self._add(name, None)
        elif folder and self.user.exists(beside := os.path.join(folder, name)):
            self._add(beside, root)
        elif not self._search(name, every) or every:
            self.system_names.add(name)
            self._follow_system([name])
            self._follow_libraries(name)

    def _follow_libraries(self, first: str) -> None:
        """Add a wheel's header, or what will stand in for that of a known library."""
        pending, seen = [first], {first}
        while pending:
            name = pending.pop()
            if name in self.library_files or self.system.find(name):
                continue
            header = self.libraries.read(name) if self.libraries.is_given(name) else None
            if header:
                self.library_files[name], included = header
            else:
                included = list(stand_in_includes(name))
            new = [each for each in included if each not in seen]
            seen.update(new)
            self._follow_system(new)
            pending += new

    def _add_defined_headers(self, texts: Sequence[bytes]) -> None:
        """A macro may name a header anywhere, or a folder to which another macro adds a name."""
        for name in sorted({name for data in texts for name in _names_in_definitions(data)}):
            if os.path.isabs(name) and os.path.isdir(name) and name.strip("/"):
                for path in _headers_below(name):
                    self._add(path, None)
            elif "\0" not in name:
                for folder, root in sorted(self.computed_at, key=str):
                    self._include(name, folder, root)

    def _resolve(self, spelled: str, root: int | None) -> str:
        """Return a path with no `..` in it, noting each link that one leads out of."""
        if ".." not in spelled and not self._followed:
            return os.path.normpath(spelled)
        path = os.sep
        for part in Path(spelled).parts[1:]:
            if part == "..":
                if os.path.islink(path):
                    self.escaped.add(path)
                path = os.path.dirname(path)
                continue
            path = os.path.join(path, part)
            if path in self._followed:
                if root is not None:
                    self.links_of.setdefault(root, {})[path] = os.path.realpath(path)
                path = os.path.realpath(path)
        return path

    def _search(self, name: str, every: bool = False) -> bool:
        """Add the first header of this name in the include folders, or `every` one."""
        found = False
        for root in range(1, len(self.roots)):
            path = os.path.join(self.roots[root], name)
            if self.user.exists(path):
                self.used_roots.add(root)
                self._add(path, root)
                found = True
                if not every:
                    break
        return found

    def _add(self, spelled: str, root: int | None) -> None:
        """Add a user's header. It has no `root` if an absolute path led to it."""
        path = self._resolve(spelled, root)
        if root is None:
            if path in self.absolute_digests or not self.user.exists(spelled):
                return
            data = self.user.read(spelled)
            self.absolute_digests[path] = hashlib.sha256(data).hexdigest()
        elif path in self.headers_of.setdefault(root, set()):
            return
        else:
            self.headers_of[root].add(path)
            data = self.contents.setdefault(path, self.user.read(spelled))
        self._pending.append((data, os.path.dirname(spelled), root))

    def _add_every_header(self, folder: str, root: int | None) -> None:
        """A macro names the header, so it may be any in the folders that are searched."""
        for path in _headers_below(folder):
            self._add(path, root)
        for include_root in range(1, len(self.roots)):
            self.used_roots.add(include_root)
            for path in _headers_below(self.roots[include_root]):
                self._add(path, include_root)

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


def scan_includes(
    source: bytes,
    definitions: bytes,
    roots: Sequence[Path],
    user: UserHeaders,
    system: SystemHeaders,
    libraries: LibraryHeaders,
    implicit_headers: Sequence[str],
) -> IncludeScan:
    """Follow a link only if a `..` leads out of it, since its target is a path of this machine."""
    key = (
        included_names(source),
        b"include_next" in source,
        tuple(roots),
        libraries,
        *implicit_headers,
    )
    if key in user.scans:
        return user.scans[key]
    followed: frozenset[str] = frozenset()
    while True:
        scan = IncludeScan(roots, user, system, libraries, followed)
        scan.run(source, definitions, implicit_headers)
        if scan.escaped <= followed:
            break
        followed |= scan.escaped
    if not scan.computed_at:  # Otherwise the source's macros count too, and not just its includes.
        user.scans[key] = scan
    return scan


def _headers_below(top: str) -> Iterator[str]:
    """Yield every header under `top`, except in hidden folders, caches and virtual environments."""
    for folder, children, files in os.walk(top):
        if "CACHEDIR.TAG" in files or "pyvenv.cfg" in files:
            children.clear()
            continue
        children[:] = sorted(child for child in children if not child.startswith("."))
        yield from (os.path.join(folder, f) for f in sorted(files) if f.endswith(_HEADER_SUFFIXES))
