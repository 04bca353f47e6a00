"""One compile: what goes into it, and carrying it out in a worker process."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun
from kbuild.build.render import Source
from kbuild.build.toolchain import find_compiler, overloads, patches, probe
from kbuild.build.toolchain.base import Compiler
from kbuild.build.toolchain.cpp import KernelDeclaration, find_kernels, plain_name
from kbuild.build.toolchain.flags import Flags, gather_flags
from kbuild.build.toolchain.headers import (
    MAIN,
    Macros,
    SourceTree,
    SystemHeaders,
    gather,
    header_digests,
)
from kbuild.build.toolchain.locate import CompilerMemo
from kbuild.build.toolchain.portable import portable_ptx, portable_text
from kbuild.hardware.target import Arch
from kbuild.plan.artifact import Artifact

# The names under which the compiler knows the parts of the source.
PRELUDE, BODY, CALLS = "kbuild-prelude", "kbuild-source", "kbuild-calls"


@dataclass(frozen=True)
class CompileJob:
    compiler: Compiler
    arch: Arch
    flags: Flags
    tree: SourceTree
    kernels: tuple[str, ...]  # an empty name is the source's only kernel
    body: str
    bounds: Mapping[str, tuple[int, int]]
    is_traced: bool
    questions: tuple[probe.Question, ...]

    def inputs(self) -> dict[str, Any]:
        """Everything that the artifact depends on. No path of this machine is among it."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self.tree.files.items()}
        return {
            "compiler": self.compiler.name,
            "versions": dict(self.compiler.versions),
            "arch": str(self.arch),
            "flags": self.flags.spelled(),
            "kernels": list(self.kernels),
            "source": files.pop(MAIN),
            "headers": {**files, **self.tree.digests},
            "folders": dict(self.tree.links),
            **({"bounds": {k: list(v) for k, v in self.bounds.items()}} if self.bounds else {}),
            **({"trace": patches.TRACE_VERSION} if self.is_traced else {}),
            **({"questions": list(map(list, self.questions))} if self.questions else {}),
        }

    def declarations(self) -> list[KernelDeclaration]:
        return _declarations(self.tree)


def _declarations(tree: SourceTree) -> list[KernelDeclaration]:
    texts = [data.decode("utf-8", "replace") for data in tree.files.values()]
    return [found for text in texts if "__global__" in text for found in find_kernels(text)]


@dataclass(frozen=True)
class CompileFailure:
    log: str
    ptx: str = ""  # set if it was ptxas that failed
    found: tuple[str, ...] | None = None  # set if the source has no single kernel


def prepare(source: Source, compiler: Compiler, system: SystemHeaders) -> CompileJob:
    config = source.config
    recipe = config.recipe
    flags = gather_flags((*recipe.project.flags, *recipe.flags), compiler.flag_variables)
    forced = [
        os.path.abspath(name) if os.path.isfile(name) else name for name in flags.pre_includes
    ]
    prelude = "".join(f'#include "{name}"\n' for name in forced) + source.prelude
    questions = tuple(config.layout_queries)
    ending = "".join(f"#undef {name}\n" for name in source.defines)
    ending += f"#include <kbuild/{'members' if questions else 'signature'}.cuh>\n"
    roots = (*recipe.include, *recipe.project.include, *flags.folders, *source.folders)
    tree = gather(
        [(PRELUDE, prelude, False), (BODY, source.body + "\n", True), (PRELUDE, ending, False)],
        [source.path.parent, *dict.fromkeys(roots)],
        system,
        compiler.implicit_headers,
        Macros(source.defines, [word.text for word in recipe.overrides]),
    )
    # A template is written for kbuild, so it can say `overload`, and need not be read here.
    declared = [] if recipe.is_template else _declarations(tree)
    names = {kernel: overloads.resolve(config, kernel, declared) for kernel in config.kernels}
    bounds = {names[kernel]: limits for kernel, limits in config.bounds.items()}
    kernels = tuple(names.values())
    return CompileJob(
        compiler,
        config.arch,
        flags,
        tree,
        kernels,
        source.body,
        bounds,
        config.is_traced,
        questions,
    )


def preload() -> None:
    """Import in a worker what its first compile would."""
    with contextlib.suppress(ImportError):
        importlib.import_module("cuda.bindings.nvrtc")


def run(job: CompileJob) -> Artifact | CompileFailure:
    """Compile `job`. This changes the working folder, so it belongs in a worker process."""
    try:
        with tempfile.TemporaryDirectory(prefix="kbuild-") as name:
            folder = Path(name).resolve()
            job.tree.write(folder)
            os.chdir(folder)
            try:
                return _compile(job, folder)
            finally:
                os.chdir("/")
    except OSError as error:
        message = f"cannot build in a temporary folder: {error.strerror or error}"
        raise CannotRun(message, hint="free some space, or set TMPDIR") from None


def run_on_node(job: CompileJob, memo: CompilerMemo) -> Artifact | CompileFailure:
    """On another machine, with its own compiler, if that is all that the key says."""
    here = f"on the node {os.uname().nodename}"
    own = find_compiler(job.compiler.name, memo)
    if dict(own.versions) != dict(job.compiler.versions):
        raise CannotRun(f"{here}, {own.name} is {own.versions}, not {job.compiler.versions}")
    folders = list(zip(job.compiler.system_folders, own.system_folders, strict=False))
    for path, digest in job.tree.outside.items():
        moved = (
            new / Path(path).relative_to(old)
            for old, new in folders
            if Path(path).is_relative_to(old)
        )
        file = next(moved, Path(path))
        if not file.is_file() or digest not in header_digests(file):
            raise CannotRun(f"{here}, the header {file} is not the same")
    return run(replace(job, compiler=own))


def _compile(job: CompileJob, folder: Path) -> Artifact | CompileFailure:
    names = list(job.kernels)
    if "" in names:
        only = _only_kernel(job, folder)
        if isinstance(only, CompileFailure):
            return only
        names[names.index("")] = only
    asking = probe.probe_text(names, job.questions)
    source = job.tree.files[MAIN] + f'#line 1 "{CALLS}"\n{asking}'.encode()
    (folder / MAIN).write_bytes(source)
    front = job.compiler.to_ptx(folder, job.tree, job.arch, job.flags)
    if front.product is None:
        return CompileFailure(front.log)
    ptx = portable_ptx(
        front.product.decode("utf-8", "replace"), job.compiler.system_folders, folder
    )
    ptx, answers, facts = probe.take_answers(ptx, job.questions)
    if (len(answers), len(facts)) != (len(names), len(job.questions)):
        return CompileFailure(
            f"{front.log}error: the compiler left kbuild's signature probe out of the PTX\n"
        )
    for index, (symbol, _) in enumerate(answers):
        if symbol not in probe.entries(ptx):
            return CompileFailure(
                f"{CALLS}({index + 1}): error: it is not a defined __global__ function\n"
            )
    symbols = dict(zip(job.kernels, (symbol for symbol, _ in answers), strict=True))
    for name, bounds in job.bounds.items():
        ptx = patches.with_bounds(ptx, symbols[name], *bounds)
    for symbol in dict.fromkeys(symbols.values()) if job.is_traced else ():
        ptx = patches.with_trace(ptx, symbol)
    back = job.compiler.assemble(folder, ptx, job.arch, job.flags)
    if back.product is None:
        return CompileFailure(back.log, ptx)

    declarations = job.declarations()
    kernels = []
    for name, (symbol, parameters) in zip(names, answers, strict=True):
        texts = {
            d.parameters
            for d in declarations
            if d.name == plain_name(symbol) and len(d.parameters) == len(parameters)
        }
        if len(texts) == 1:
            parameters = tuple(
                replace(p, declared=text) for p, text in zip(parameters, texts.pop(), strict=True)
            )
        kernels.append(probe.describe_kernel(name, symbol, parameters, ptx, back.log))
    # ptxas says that it has serialised WGMMA, or ignored setmaxnreg, in a line marked "info".
    said = (
        line for line in back.log.splitlines(True) if re.search("warning|Performance Loss", line)
    )
    warnings = front.log + "".join(said)
    warnings = portable_text(warnings.strip(), job.compiler.system_folders, folder)
    commands = front.command, back.command
    return Artifact(source, ptx, back.product, tuple(kernels), commands, warnings, tuple(facts))


def _only_kernel(job: CompileJob, folder: Path) -> str | CompileFailure:
    """The source's one kernel: from its text if that is plain, or else by compiling it."""
    written = find_kernels(job.body)
    if len(written) == 1 and not written[0].is_template:
        return written[0].name
    stage = job.compiler.to_ptx(folder, job.tree, job.arch, job.flags)
    if stage.product is None:
        return CompileFailure(stage.log)
    names = map(plain_name, probe.entries(stage.product.decode("utf-8", "replace")))
    found = tuple(name for name in names if not name.startswith(("cub::", "thrust::")))
    return found[0] if len(found) == 1 else CompileFailure("", found=found)
