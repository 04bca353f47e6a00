"""Carry out a compile job in a worker process: source to PTX, and PTX to a cubin."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.ptx import link
from kbuild.build.ptx.entries import kernel_symbols
from kbuild.build.toolchain import find_compiler, patches, probe
from kbuild.build.toolchain.base import ToolResult
from kbuild.build.toolchain.cpp import KernelDeclaration, find_kernels
from kbuild.build.toolchain.headers import header_digests
from kbuild.build.toolchain.host_code import compile_to_ptx
from kbuild.build.toolchain.job import CALLS, CompileJob
from kbuild.build.toolchain.mangling import plain_name
from kbuild.build.toolchain.memo import CompilerMemo
from kbuild.build.toolchain.parts import outline_of, part_of
from kbuild.build.toolchain.portable import portable_ptx, portable_text
from kbuild.build.toolchain.probe import ProbedKernel
from kbuild.build.toolchain.source_tree import MAIN, linked_unit
from kbuild.plan.artifact import Artifact

# nvcc names a module's private symbols after its first function, or else after its process.
_NAMES_THE_MODULE = b"void kbuild_module() {}\n"


@dataclass(frozen=True)
class CompileFailure:
    log: str
    ptx: str = ""  # set if it was ptxas that failed
    kernels_found: tuple[str, ...] | None = None  # set if there had to be one, and there was not
    missing_headers: tuple[str, ...] = ()  # what the compile went without
    undefined: tuple[str, ...] = ()  # the symbols that the kernels use, and no source defines


@dataclass(frozen=True)
class _CompiledUnit:
    result: ToolResult
    ptx: str
    is_whole: bool  # as against having only the device code that was wanted


Part = _CompiledUnit | CompileFailure


def preload() -> None:
    """Do nothing. A worker that is sent this has imported the module ahead of its first compile."""


def run(job: CompileJob, parts: Sequence[Part] = ()) -> Artifact | CompileFailure:
    """Compile `job`. This changes the working folder, so it belongs in a worker process.

    `parts` has what `compile_part` gives for each of `part_numbers`, if that has been done.
    """
    parts = parts or [compile_part(job, number) for number in part_numbers(job)]
    with _build_folder(job) as folder:
        return _compile(job, folder, parts)


def part_numbers(job: CompileJob) -> range:
    """A job that is divided has one more part, for the probe."""
    return range(job.parts + 1 if job.parts > 1 else 0)


def compile_part(job: CompileJob, number: int) -> Part:
    """Like `run`, this belongs in a worker process."""
    if number < job.parts:
        source = part_of(job.tree.files[MAIN], number, job.parts)
    else:
        source = outline_of(probe.with_probe(job, job.kernels))
    with _build_folder(job) as folder:
        return _compile_unit(job, folder, source, wanted=None)


@contextmanager
def _build_folder(job: CompileJob) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="kbuild-") as name:
            folder = Path(name).resolve()
            job.tree.write(folder)
            os.chdir(folder)
            try:
                yield folder
            finally:
                os.chdir("/")
    except OSError as error:
        message = f"cannot build in a temporary folder: {error.strerror or error}"
        raise CannotRun(message, hint="free some space, or set TMPDIR") from None


def run_on_node(job: CompileJob, memo: CompilerMemo) -> Artifact | CompileFailure:
    """Compile `job` on a Ray node, if its compiler and headers are those that the key names."""
    here = f"on the node {os.uname().nodename}"
    local = find_compiler(job.compiler.name, memo, job.compiler.cuda_version // 1000)
    if dict(local.versions) != dict(job.compiler.versions):
        raise CannotRun(f"{here}, {local.name} is {local.versions}, not {job.compiler.versions}")
    for path, digest in job.tree.uncopied.items():
        file = Path(path)
        for theirs, ours in zip(job.compiler.system_folders, local.system_folders, strict=False):
            if file.is_relative_to(theirs):
                file = ours / file.relative_to(theirs)
                break
        if not file.is_file() or digest not in header_digests(file):
            raise CannotRun(f"{here}, the header {file} is not the same")
    return run(replace(job, compiler=local))


def _compile(job: CompileJob, folder: Path, parts: Sequence[Part]) -> Artifact | CompileFailure:
    compiler, names = job.compiler, list(job.kernels)
    if "" in names:
        only = _only_kernel(job, folder)
        if isinstance(only, CompileFailure):
            return only
        names[names.index("")] = only
    source = probe.with_probe(job, names)
    wanted = [*names, *(owner for owner, _ in job.layout_queries)]
    units = []
    for part in parts or [_compile_unit(job, folder, source, wanted)]:
        if isinstance(part, CompileFailure):
            return part
        units.append(part)
    *with_kernels, compiled = units

    front_end, ptx = compiled.result, compiled.ptx
    probed, layouts = probe.read_probe(ptx, job.layout_queries)
    if len(probed) != len(names) or len(layouts) != len(job.layout_queries):
        problem = "the compiler left kbuild's signature probe out of the PTX"
        return CompileFailure(f"{front_end.log}error: {problem}\n")
    ptx = probe.without_probe(ptx)
    symbols = kernel_symbols(ptx)
    for line, kernel in enumerate(probed, 1):
        if kernel.symbol not in symbols:
            problem = "it is not a defined __global__ function"
            return CompileFailure(f"{CALLS}({line}): error: {problem}\n")

    if with_kernels:
        ptx = link.link([unit.ptx for unit in with_kernels], symbols)
    elif job.linked or link.undefined_symbols(ptx):
        roots = [*(k.symbol for k in probed), *(each.symbol for each in layouts if each.symbol)]
        linked = _link(job, folder, ptx, roots)
        if isinstance(linked, CompileFailure):
            return linked
        ptx = linked

    ptx = _patch(job, ptx, probed)
    ptxas = compiler.assemble(folder, ptx, job.arch, job.flags)
    if ptxas.output is None:
        return CompileFailure(ptxas.log, ptx)

    declarations = job.declarations()
    kernels = tuple(
        probe.describe_kernel(name, _with_declared_text(kernel, declarations), ptx, ptxas.log)
        for name, kernel in zip(names, probed, strict=True)
    )
    logs = dict.fromkeys(unit.result.log for unit in units)
    warnings = "".join([*logs, _ptxas_warnings(ptxas.log)]).strip()
    return Artifact(
        source=source,
        ptx_bytes=ptx.encode(),
        cubin=ptxas.output,
        cubin_digest=hashlib.sha256(ptxas.output).hexdigest(),
        kernels=kernels,
        commands=(front_end.command, ptxas.command),
        log=portable_text(warnings, compiler.system_folders, folder),
        layouts=tuple(layouts),
    )


def _compile_unit(
    job: CompileJob, folder: Path, source: bytes, wanted: Sequence[str] | None
) -> _CompiledUnit | CompileFailure:
    if job.linked and job.compiler.name != "nvrtc":
        source = _NAMES_THE_MODULE + source
    front_end = compile_to_ptx(job, folder, source, wanted)
    result = front_end.result
    if result.output is None:
        return CompileFailure(result.log, missing_headers=front_end.missing_headers)
    ptx = portable_ptx(
        result.output.decode("utf-8", "replace"), job.compiler.system_folders, folder
    )
    return _CompiledUnit(
        result, link.with_plain_names(ptx) if job.linked else ptx, front_end.is_whole
    )


def _link(job: CompileJob, folder: Path, ptx: str, roots: Sequence[str]) -> str | CompileFailure:
    """Return PTX that has the `roots`, with what they need from the linked sources."""
    others = replace(job, flags=job.flags.without_debugging())  # Debug sections cannot be joined.
    wanted: set[str] = set()
    units: dict[int, _CompiledUnit] = {}
    linked = link.link([ptx], roots)
    # A source that does not compile whole gives only what is wanted, which may want more in turn.
    while new := set(map(plain_name, link.undefined_symbols(linked))) - wanted:
        wanted |= new
        for number in range(job.linked):
            if number in units and units[number].is_whole:
                continue
            compiled = _compile_unit(others, folder, job.tree.files[linked_unit(number)], [*wanted])
            if isinstance(compiled, CompileFailure):
                return compiled
            units[number] = compiled
        try:
            linked = link.link([ptx, *(unit.ptx for unit in units.values())], roots)
        except link.DuplicateSymbol as error:
            problem = f"`{plain_name(str(error))}` is defined in two of the linked sources"
            return CompileFailure(f"error: {problem}\n")
    if undefined := link.undefined_symbols(linked):
        return CompileFailure("", undefined=tuple(undefined))
    return linked


def _patch(job: CompileJob, ptx: str, probed: Sequence[ProbedKernel]) -> str:
    symbols = {name: kernel.symbol for name, kernel in zip(job.kernels, probed, strict=True)}
    for name, (threads, blocks) in job.bounds.items():
        ptx = patches.with_bounds(ptx, symbols[name], threads, blocks)
    if job.is_traced:
        for symbol in dict.fromkeys(symbols.values()):
            ptx = patches.with_trace(ptx, symbol)
    return ptx


def _with_declared_text(
    kernel: ProbedKernel, declarations: Sequence[KernelDeclaration]
) -> ProbedKernel:
    """Add each parameter's source text, for messages, if only one declaration can be meant."""
    name, count = plain_name(kernel.symbol), len(kernel.parameters)
    texts = {d.parameters for d in declarations if d.name == name and len(d.parameters) == count}
    if len(texts) != 1:
        return kernel
    pairs = zip(kernel.parameters, texts.pop(), strict=True)
    return replace(kernel, parameters=tuple(replace(p, declared=text) for p, text in pairs))


def _ptxas_warnings(log: str) -> str:
    # ptxas says that it has serialised WGMMA, or ignored setmaxnreg, in a line marked "info".
    lines = log.splitlines(keepends=True)
    return "".join(line for line in lines if re.search("warning|Performance Loss", line))


def _only_kernel(job: CompileJob, folder: Path) -> str | CompileFailure:
    """Name the source's one kernel: from its text if that is clear, or else by compiling it."""
    written = find_kernels(job.body)
    if len(written) == 1 and not written[0].is_template:
        return written[0].name
    compiled = _compile_unit(job, folder, job.tree.files[MAIN], None)
    if isinstance(compiled, CompileFailure):
        return compiled
    names = map(plain_name, kernel_symbols(compiled.ptx))
    found = tuple(name for name in names if not name.startswith(("cub::", "thrust::")))
    return found[0] if len(found) == 1 else CompileFailure("", kernels_found=found)
