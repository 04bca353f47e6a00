"""Everything that goes into one compile, and so into its cache key."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kbuild.base.record import record
from kbuild.build.render import Source
from kbuild.build.toolchain import overloads
from kbuild.build.toolchain.base import Compiler
from kbuild.build.toolchain.cpp import KernelDeclaration, find_kernels
from kbuild.build.toolchain.flags import Flags, gather_flags
from kbuild.build.toolchain.headers import SystemHeaders, UserHeaders
from kbuild.build.toolchain.parts import count_parts
from kbuild.build.toolchain.source_tree import MAIN, Macros, SourcePart, SourceTree, gather
from kbuild.build.toolchain.type_codes import define_codes
from kbuild.hardware.target import Arch

# The file names under which the compiler reports the parts of the source.
PRELUDE, BODY, CALLS = "kbuild-prelude", "kbuild-source", "kbuild-calls"
RECIPE_PRELUDE = "kbuild-recipe-prelude"
PROBE_HEADERS = ("kbuild/signature.cuh", "kbuild/members.cuh")
TRACE_VERSION = 1  # Raise it whenever `patches.with_trace` writes other code.


@record
class CompileJob:
    compiler: Compiler
    arch: Arch
    flags: Flags
    tree: SourceTree
    kernels: tuple[str, ...]  # an empty name stands for the source's only kernel
    body: str
    bounds: Mapping[str, tuple[int, int]]  # __launch_bounds__ to give to a kernel
    is_traced: bool
    layout_queries: tuple[tuple[str, str], ...]  # each an owner and a member, as in `Config`
    is_template: bool
    linked: int  # how many other sources are linked with it
    parts: int  # into how many its kernels are divided, as in parts.py

    def inputs(self) -> dict[str, Any]:
        """Return everything that the artifact depends on, with no path of this machine.

        Cache keys hash this, and manifests store it, so its keys must keep their spelling.
        """
        files = {name: _digest(data) for name, data in self.tree.files.items()}
        inputs: dict[str, Any] = {
            "compiler": self.compiler.name,
            "versions": dict(self.compiler.versions),
            "arch": str(self.arch),
            "flags": self.flags.spelled(),
            "kernels": list(self.kernels),
            "source": files.pop(MAIN),
            "headers": {**files, **self.tree.digests},
            "folders": dict(self.tree.links),
        }
        if self.flags.changes_ptxas_mode:
            inputs["ptxas"] = self.flags.for_ptxas()
        if self.bounds:
            inputs["bounds"] = {kernel: list(bounds) for kernel, bounds in self.bounds.items()}
        if self.is_traced:
            inputs["trace"] = TRACE_VERSION
        if self.parts > 1:
            inputs["parts"] = self.parts
        if self.layout_queries:
            inputs["questions"] = [list(query) for query in self.layout_queries]
        return inputs

    def declarations(self) -> list[KernelDeclaration]:
        return _declarations(self.tree)


@lru_cache(maxsize=256)  # Most of a job's files are those of the job before it.
def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _declarations(tree: SourceTree) -> list[KernelDeclaration]:
    texts = [data.decode("utf-8", "replace") for data in tree.files.values()]
    return [found for text in texts if "__global__" in text for found in find_kernels(text)]


def prepare(
    source: Source, compiler: Compiler, system: SystemHeaders, user: UserHeaders
) -> CompileJob:
    config = source.config
    recipe = config.recipe
    flags = gather_flags((*recipe.project.flags, *recipe.flags), compiler.flag_variables)
    if compiler.name == "nvrtc":
        flags = flags.for_nvrtc()
    if recipe.is_template:
        flags = flags.with_half_operators(unless=recipe.flags)
    if recipe.link:
        flags = flags.with_option("-rdc", "true")
    pre_includes = [
        os.path.abspath(name) if os.path.isfile(name) else name for name in flags.pre_includes
    ]
    prelude = "".join(f'#include "{name}"\n' for name in pre_includes) + source.prelude
    own_prelude = [SourcePart(RECIPE_PRELUDE, source.own_prelude, is_users=True)]

    layout_queries = tuple(config.layout_queries)
    ending = "".join(f"#undef {name}\n" for name in source.defines)
    ending += f"#include <kbuild/{'members' if layout_queries else 'signature'}.cuh>\n"
    ending += define_codes(config.known_dtypes.values())

    include_folders = (*recipe.include, *recipe.project.include, *flags.folders, *source.folders)
    macros = Macros(
        defines=tuple(source.defines.items()),
        overrides=tuple(word.text for word in recipe.overrides),
        from_flags=tuple(flags.definitions()),
        expands_pragmas=compiler.name != "nvrtc",
    )
    tree = gather(
        [
            SourcePart(PRELUDE, prelude, is_users=False),
            *(own_prelude if recipe.prelude else ()),
            SourcePart(BODY, source.body + "\n", is_users=True),
            SourcePart(PRELUDE, ending, is_users=False),
        ],
        [source.path.parent, *dict.fromkeys(include_folders)],
        user,
        system,
        system.with_libraries((*recipe.libraries, *recipe.project.libraries)),
        compiler.implicit_headers,
        macros,
        [os.path.relpath(path, source.path.parent) for path in source.linked],
    )
    # A template is written for kbuild, so its recipe can name an `overload` where it needs one.
    declared = [] if recipe.is_template else _declarations(tree)
    names = {kernel: overloads.resolve(config, kernel, declared) for kernel in config.kernels}
    # nvcc is too slow to start, debug sections cannot be joined, and a header may define variables.
    is_generated = recipe.schedule and recipe.schedule.writes_kernels
    is_divisible = (
        is_generated and compiler.name == "nvrtc" and not (flags.is_debug or pre_includes)
    )
    return CompileJob(
        compiler=compiler,
        arch=config.arch,
        flags=flags,
        tree=tree,
        kernels=tuple(names.values()),
        body=source.body,
        bounds={names[kernel]: bounds for kernel, bounds in config.bounds.items()},
        is_traced=config.is_traced,
        layout_queries=layout_queries,
        is_template=recipe.is_template,
        linked=len(source.linked),
        parts=count_parts(len(names)) if is_divisible else 1,
    )
