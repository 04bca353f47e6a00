"""Turn a compiler's log into errors at the lines that the user wrote."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.base.errors import (
    CheckFailed,
    KbuildError,
    Location,
    RecipeError,
    display_path,
    suggest,
)
from kbuild.base.files import read_text
from kbuild.build.render import Source
from kbuild.build.toolchain.cpp import seems_to_define
from kbuild.build.toolchain.job import BODY, CALLS, PRELUDE, RECIPE_PRELUDE, CompileJob
from kbuild.build.toolchain.libraries import missing_header_hint
from kbuild.build.toolchain.mangling import plain_name
from kbuild.build.toolchain.source_tree import REDEFINED

if TYPE_CHECKING:
    from kbuild.build.toolchain.compile import CompileFailure

ERROR = re.compile(
    r"^(?P<file>[^\n]+?)(?:\((?P<line>\d+)\)|:(?P<gcc_line>\d+)(?::\d+)?): "
    r"(?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<message>.*)",
    re.MULTILINE,
)
_PTXAS_ERROR = re.compile(
    r"^ptxas (?:kernel\.ptx, line (\d+); )?(?:error|fatal) *: (.*)", re.MULTILINE
)
_HOST_HEADER = re.compile(
    r'source file "(c?std\w+(\.h)?|c(math|float|limits|assert)|\w+\.h|[a-z_]+)"'
)


def origin(source: Source, job: CompileJob, file: str, line: int) -> tuple[Path, int] | None:
    """Return the user's file and line for a place that the compiler or the PTX names."""
    name = file.removeprefix("/kbuild/")
    if name == BODY:
        return source.origin(line)
    return (job.tree.origins[name], line) if name in job.tree.origins else None


def _locate(
    source: Source, job: CompileJob, file: str, line: int, word: str = ""
) -> Location | None:
    found = origin(source, job, file, line)
    return Location.of_line(found[0], read_text(found[0]), found[1], word) if found else None


def rewrite(log: str, source: Source, job: CompileJob) -> str:
    """Return `log` with the user's own paths and line numbers, and without its summary lines."""
    names = "|".join(map(re.escape, (BODY, *job.tree.origins)))

    def place(match: re.Match[str]) -> str:
        found = origin(source, job, match["file"], int(match["line"]))
        return f"{display_path(found[0])}:{found[1]}" if found else match[0]

    log = re.sub(rf"(?P<file>{names})[(:](?P<line>\d+)\)?", place, log)
    log = re.sub(rf'line (?P<line>\d+) of "?(?P<file>{names})"?', place, log)
    noise = (
        r"^(\d+ (catastrophic )?errors? detected in .*|compilation terminated\."
        r"|Compilation terminated\.|Remark: .*|)\n"
    )
    return re.sub(noise, "", log + "\n", flags=re.MULTILINE).rstrip()


def explain_failure(failure: CompileFailure, source: Source, job: CompileJob) -> KbuildError:
    if failure.kernels_found is not None:
        return _no_single_kernel(failure.kernels_found, source, job)
    if failure.undefined:
        return _undefined_symbol(failure.undefined[0], source, job)
    if failure.ptx:
        return _assembler_error(failure, source, job)
    return _front_end_error(failure, source, job)


def _undefined_symbol(symbol: str, source: Source, job: CompileJob) -> RecipeError:
    name = plain_name(symbol)
    others = sorted(set(source.path.parent.glob("*.cu")) - {source.path, *source.linked})
    found = [file for file in others if seems_to_define(read_text(file), name)]
    hint = "list the .cu file that defines it in `link`"
    if found:
        hint = f"{display_path(found[0])} seems to define it: list that file in `link`"
    assert source.config.recipe.source
    message = f"the kernel uses `{name}`, which is declared but not defined"
    return RecipeError(message, source.config.recipe.source.where, hint)


def _front_end_error(failure: CompileFailure, source: Source, job: CompileJob) -> KbuildError:
    first = ERROR.search(failure.log)
    if first is None:
        return CheckFailed(f"{job.compiler.name} failed:\n{rewrite(failure.log, source, job)}")
    line, message = int(first["line"] or first["gcc_line"]), first["message"]
    if first["file"] == CALLS:  # It has a line for each kernel, and then for each layout query.
        if line > len(job.kernels):
            query = job.layout_queries[line - 1 - len(job.kernels)]
            return _bad_layout_query(query, message, source)
        return _bad_call(source.config.kernels[line - 1], message, source, job)
    quoted = re.search(r'"([^"]+)"', message)
    where = _locate(source, job, first["file"], line, quoted[1] if quoted else "")
    if first["file"] == RECIPE_PRELUDE and source.config.recipe.prelude:
        where = source.config.recipe.prelude.where
    if redefined := re.search(rf"{REDEFINED}(\w+)", message):
        name = redefined[1]
        hint = (
            f'add overrides = ["{name}"], wrap it in `#ifndef {name}`, or leave it out of `defines`'
        )
        return RecipeError(f"the recipe defines `{name}`, and the source redefines it", where, hint)
    hint = _source_hint(message, where, source, job)
    is_in_source = not job.is_template and first["file"] != RECIPE_PRELUDE
    if failure.missing_headers:
        hint = f"{hint}\n{missing_header_hint(failure.missing_headers)}".lstrip()
    elif not hint and is_in_source and message.endswith('" is undefined'):
        hint = "no included header is missing. If other code must come first, put it in `prelude`"
    if where is None:
        inside = "" if first["file"] == PRELUDE else f" (in {first['file']}:{line})"
        return CheckFailed(f"{message}{inside}\n{rewrite(failure.log, source, job)}", hint=hint)
    # The compiler's own excerpt shows expanded text, and the location already shows the user's.
    rest = re.sub(r"\A\n(?:[^\n]*\n[ \t|]*\^~*\n)?", "", failure.log[first.end() :])
    rest = re.sub(rf"^{CALLS}\(.*\n(?:[ \t].*\n)*", "", rest, flags=re.MULTILINE)
    return CompileError(message, where, hint, rewrite(rest, source, job))


def _source_hint(message: str, where: Location | None, source: Source, job: CompileJob) -> str:
    is_missing_host_header = "open source file" in message and _HOST_HEADER.search(message)
    if job.compiler.name == "nvrtc" and is_missing_host_header:
        return 'NVRTC has no host headers: use <cuda/std/...> for those, or set compiler = "nvcc"'
    if where and "undefined" in message and re.search(r"\btex[123]D|\btexture ?<", where.excerpt()):
        return "CUDA 12 removed texture references, and a recipe cannot describe a texture"
    for name, text in source.defines.items():
        if where and re.search(rf"\b{name}\b", where.excerpt()):
            return f"the recipe makes `{name}` a macro for `{text}`"
    return ""


class CompileError(CheckFailed):
    """The first error, located, followed by whatever else the compiler said."""

    def __init__(
        self, message: str, where: Location | None, hint: str = "", rest: str = ""
    ) -> None:
        super().__init__(message, where, hint)
        self.rest = rest

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.rest}".rstrip()


def _call_location(kernel: str, source: Source) -> Location:
    return next(launch.call.where for name, launch in source.config.launches if name == kernel)


def _no_single_kernel(found: tuple[str, ...], source: Source, job: CompileJob) -> RecipeError:
    where, file = _call_location("", source), display_path(source.path)
    candidates = list(map(str, job.declarations())) or list(found)
    if not candidates:
        return RecipeError(f"{file} has no __global__ function", where)
    hint = 'name it, with any template arguments: call = "kernel<...>(...)". It has:'
    message = f"without `call`, {file} must compile to one kernel, and it gives {len(found)}"
    return RecipeError(message, where, "\n  ".join([hint, *candidates]))


def _bad_layout_query(query: tuple[str, str], said: str, source: Source) -> RecipeError:
    owner, member = query
    subject = f"the member `{member}`" if member else f"the variable `{owner}`"
    hint = ""
    if "pointer-to-class" in said:
        said = "its struct goes to a type that is neither a struct nor a pointer to one"
        hint = "check the order of the arguments. In place of `void*`, declare the struct's type"
    where = source.config.layout_queries[query].where
    return RecipeError(f"cannot set {subject}: {said}", where, hint)


def _bad_call(kernel: str, said: str, source: Source, job: CompileJob) -> RecipeError:
    where = _call_location(kernel, source)
    name = re.split("[<(]", kernel)[0].removeprefix("::")
    declarations = job.declarations()
    unqualified = name.rpartition("::")[2]
    in_any_namespace = [d for d in declarations if d.name.rpartition("::")[2] == unqualified]
    exact = [d for d in in_any_namespace if d.name == name]
    candidates = exact or in_any_namespace
    if len(candidates) > 1:
        hint = "\n  ".join(["the candidates are:", *map(str, candidates)])
        if exact:
            hint += "\nlist the types of its parameters in the launch's `overload`"
        problem = "is none of the overloads" if kernel.endswith(")") else "is ambiguous"
        return RecipeError(f"`{kernel}` {problem}", where, hint)
    if candidates and not exact:
        hint = f"did you mean `{candidates[0].name}`?"
        return RecipeError(f"there is no kernel `{name}`", where, hint)
    if exact:
        hint = f"it is declared as {exact[0]}"
        if exact[0].is_template:
            said = "its template arguments are missing or do not fit"
        return RecipeError(f"cannot resolve `{kernel}`: {said}", where, hint)
    hint = suggest(name, {d.name for d in declarations})
    return RecipeError(f"cannot resolve the kernel `{kernel or name}`: {said}", where, hint)


def _assembler_error(failure: CompileFailure, source: Source, job: CompileJob) -> CheckFailed:
    errors = _PTXAS_ERROR.findall(failure.log) or [("", failure.log.strip())]
    line, message = errors[0]
    where = None
    if line:
        files = dict(re.findall(r'^\s*\.file\s+(\d+)\s+"(.*)"', failure.ptx, re.MULTILINE))
        before = "\n".join(failure.ptx.split("\n")[: int(line)])
        places = re.findall(r"\.loc\s+(\d+) (\d+)", before)[::-1]
        located = (_locate(source, job, files.get(file, ""), int(row)) for file, row in places)
        where = next(filter(None, located), None)
    hint = ""
    if "not supported on .target" in message and re.search("wgmma|setmaxnreg", message):
        hint = 'this needs sm_90a: pass --arch sm_90a, or set arch = "sm_90a" in the recipe'
    elif "not supported on .target" in message and not job.arch.suffix and job.arch.number >= 90:
        hint = f"it may need the chip's own instructions: try --arch {job.arch}a"
    elif needed := re.search(r"requires \.target (sm_\w+)", message):
        hint = f"build for {needed[1]} or later, or guard it with `#if __CUDA_ARCH__`"
    others = [text for _, text in errors[1:] if text != message and "aborted" not in text]
    return CompileError(message, where, hint, "\n".join(dict.fromkeys(others)))
