"""Copy a source and the user's headers into a build folder, under names that never vary.

The compiler is shown only this copy. So it cannot read a header that the cache key lacks, an edit
during the build cannot slip in, and no path of this machine reaches the artifact.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from kbuild.base.record import record
from kbuild.build.toolchain.cpp import c_string
from kbuild.build.toolchain.headers import (
    INCLUDE,
    IncludeScan,
    LibraryHeaders,
    SystemHeaders,
    UserHeaders,
    included_names,
    scan_includes,
)

MAIN = "src/kbuild_unit.cu"
LIBRARY_FOLDER = "library"
_UNROLL = re.compile(rb"(#[ \t]*pragma[ \t]+unroll\b)([^\n/]*)")
REDEFINED = "kbuild: the recipe defines "


@record
class SourcePart:
    label: str  # the file name under which the compiler reports it
    text: str
    is_users: bool  # as against text that kbuild adds


@record
class Macros:
    """The macros that the recipe defines."""

    defines: tuple[tuple[str, str], ...] = ()  # each a name and its text
    overrides: tuple[str, ...] = ()  # those whose definitions in the source are dropped
    from_flags: tuple[str, ...] = ()  # each as `-D` has it, such as NAME=value
    expands_pragmas: bool = False  # whether kbuild must do that for the compiler


@record
class SourceTree:
    """The files of one compile, by their paths in the build folder."""

    files: Mapping[str, bytes]
    links: Mapping[str, str]  # short plain names for folders, and the user's own links
    include: tuple[str, ...]  # the links that are include folders
    origins: Mapping[str, Path]  # where each header came from
    digests: Mapping[str, str]  # for the key: of the headers that are not copied, with no path
    uncopied: Mapping[str, str]  # the digest of each of those, by its path on this machine
    library_files: Mapping[str, bytes]  # the headers from wheels, by their names

    def write(self, folder: Path) -> None:
        for link, target in self.links.items():
            (folder / target).mkdir(parents=True, exist_ok=True)
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(os.path.relpath(target, os.path.dirname(link) or "."))
        from_wheels = {f"{LIBRARY_FOLDER}/{n}": data for n, data in self.library_files.items()}
        for name, data in {**self.files, **from_wheels}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


def gather(
    parts: Sequence[SourcePart],
    roots: Sequence[Path],
    user: UserHeaders,
    system: SystemHeaders,
    libraries: LibraryHeaders,
    implicit_headers: Sequence[str],
    macros: Macros,
    linked: Sequence[str] = (),
) -> SourceTree:
    """Return the tree of a source. `roots` holds the source's folder, then the include folders.

    The files in `linked`, whose paths start at the source's folder, are copied as headers are.
    """
    texts = [*(part.text for part in parts), *(f'#include "{name}"' for name in linked)]
    source = "\n".join(texts).encode()
    definitions = "".join(f"#define {each.replace('=', ' ', 1)}\n" for each in macros.from_flags)
    scan = scan_includes(
        source, os.fsencode(definitions), roots, user, system, libraries, implicit_headers
    )
    headers = _copy_headers(scan, macros)
    files = dict(headers.files)

    def joined(own: Sequence[SourcePart]) -> bytes:
        return b"\n".join(
            _protect_macros(
                part.text.encode(),
                part.label,
                macros if part.is_users else Macros(),
                scan.system_names,
            )
            for part in own
        )

    files[MAIN] = joined(parts)
    for number, name in enumerate(linked):
        files[linked_unit(number)] = joined([parts[0]]) + f'\n#include "{name}"\n'.encode()
    return replace(headers, files=files)


@lru_cache(maxsize=16)  # A recipe's configurations mostly have the same headers.
def _copy_headers(scan: IncludeScan, macros: Macros) -> SourceTree:
    """Return a tree that lacks only the source itself."""
    include = {root: f"include{index}" for index, root in enumerate(sorted(scan.used_roots))}
    files, links, origins = {}, {}, {}
    for number, group in enumerate(_root_groups(scan)):
        paths = sorted({path for root in group for path in scan.headers_of[root]})
        folders = [*(scan.roots[root] for root in group), *map(os.path.dirname, paths)]
        followed = dict(link for root in group for link in scan.links_of.get(root, {}).items())
        top = os.path.commonpath([*folders, *map(os.path.dirname, followed), *followed.values()])
        for link, real in sorted(followed.items()):
            links[_copied_path(link, top, number)] = _copied_path(real, top, number)
        for root in group:
            link = "src" if root == 0 else include[root]
            links[link] = _copied_path(scan.roots[root], top, number)
        for path in paths:
            copy = _copied_path(path, top, number)
            files[copy] = _protect_macros(scan.contents[path], copy, macros, scan.system_names)
            origins[copy] = Path(path)

    digests = {
        f"{os.path.basename(path)} ({number})": digest
        for number, (path, digest) in enumerate(sorted(scan.absolute_digests.items()), 1)
    }
    toolkit = "".join(sorted(set(scan.system_digests.values())))
    digests["the toolkit's headers"] = hashlib.sha256(toolkit.encode()).hexdigest()
    uncopied = scan.system_digests | scan.absolute_digests
    searched = tuple(include.values())
    if scan.library_files:
        digests["the libraries' headers"] = _digest_of(scan.library_files)
        searched += (LIBRARY_FOLDER,)
    return SourceTree(files, links, searched, origins, digests, uncopied, scan.library_files)


def linked_unit(number: int) -> str:
    """Return the name of the file that stands in MAIN's place for one of the linked sources."""
    return f"src/kbuild_linked{number}.cu"


def _digest_of(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, data in sorted(files.items()):
        digest.update(b"%b\0%d\0" % (os.fsencode(name), len(data)))
        digest.update(data)
    return digest.hexdigest()


def _copied_path(path: str, top: str, group_number: int) -> str:
    return os.path.normpath(f"tree{group_number}/{path.removeprefix(top)}")


def _root_groups(scan: IncludeScan) -> list[list[int]]:
    """Group the roots that share a header: `#pragma once` needs it to be copied only once."""
    groups: list[list[int]] = []
    for root in sorted(scan.headers_of.keys() | scan.used_roots):
        headers = scan.headers_of.setdefault(root, set())
        merged, apart = [root], []
        for group in groups:
            if any(headers & scan.headers_of[other] for other in group):
                merged += group
            else:
                apart.append(group)
        groups = [*apart, sorted(merged)]
    return sorted(groups)


def _protect_macros(data: bytes, label: str, macros: Macros, system_names: set[str]) -> bytes:
    """Return a file with its lines numbered under `label`, and the recipe's macros protected.

    A directive that would redefine one becomes an `#error`, which fires only if it is reached.
    They are also hidden from the toolkit's headers, which use names such as T and BLOCK_THREADS.
    """
    lines, defines = [f"#line 1 {c_string(label)}".encode()], dict(macros.defines)
    data = _with_unroll_counts(data, macros)
    if not defines:
        return lines[0] + b"\n" + data
    redefinition = re.compile(rb"\s*#\s*(?:define|undef)\s+(%b)\b" % "|".join(defines).encode())
    hide = "".join(f"#undef {name}\n" for name in defines).encode()
    restore = "".join(f"#define {name} {text}\n" for name, text in defines.items()).encode()
    ends_in_comment = False
    for number, line in enumerate(data.split(b"\n"), 1):
        starts_in_comment = ends_in_comment
        code = line.partition(b"//")[0]
        opens_comment = code.rfind(b"/*") > code.rfind(b"*/")
        ends_in_comment = opens_comment or (starts_in_comment and b"*/" not in line)
        is_continued = line.rstrip().endswith(b"\\")
        if starts_in_comment or b"#" not in line:
            lines.append(line)
        elif match := redefinition.match(line):
            if match[1].decode() in macros.overrides:
                replacement = b"#define KBUILD_DROPPED_%s_%d" % (match[1], number)
            else:
                replacement = b"#error " + REDEFINED.encode() + match[1]
            if ends_in_comment:
                replacement += b" /*"
            elif is_continued:
                replacement += b" \\"
            lines.append(replacement)
        elif ends_in_comment:
            lines.append(line)
        elif INCLUDE.search(line) and any(name in system_names for name, _ in included_names(line)):
            lines.append(b"%s#line %d\n%s\n%s#line %d" % (hide, number, line, restore, number + 1))
        elif re.match(rb"\s*#\s*(else|elif|endif)\b", line) and not is_continued:
            lines.append(b"%s\n#line %d" % (line, number + 1))  # a skipped branch skips its #line
        else:
            lines.append(line)
    return b"\n".join(lines)


def _with_unroll_counts(data: bytes, macros: Macros) -> bytes:
    """Put the values of the recipe's macros into each `#pragma unroll`, where nvcc expands none."""
    values = dict(each.split("=", 1) for each in macros.from_flags if "=" in each)
    values.update(macros.defines)

    def value(word: re.Match[bytes]) -> bytes:
        return values[word[0].decode()].encode() if word[0].decode() in values else word[0]

    def expanded(pragma: re.Match[bytes]) -> bytes:
        return pragma[1] + re.sub(rb"\w+", value, pragma[2])

    return _UNROLL.sub(expanded, data) if values and macros.expands_pragmas else data
