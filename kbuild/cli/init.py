"""`kbuild init`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbuild.base.errors import display_path
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, write_file

if TYPE_CHECKING:
    from kbuild.deliver.adopt.project import Adoption, NewFile


def init(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A .cu file, or a folder of them, to draft recipes for.", show_default=False
        ),
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this kernel. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the files.")
    ] = None,
    tries: Annotated[
        bool,
        typer.Option(
            "--try/--no-try",
            help="Build each draft and run it on the CPU device, to learn its roles and sizes.",
        ),
    ] = True,
    as_json: opt.Json = False,
) -> None:
    """Start a project, or draft a recipe for each kernel of a .cu file or a folder."""
    from kbuild.deliver.adopt.project import adopt, has_kernels, start
    from kbuild.deliver.adopt.result import InitSummary

    with Output(as_json) as output:
        written: list[Path] = []
        adoption = None
        if file and (not file.is_dir() or has_kernels(file)):
            adoption = adopt(file, kernel or (), out, output.warn)
            files = adoption.project_files
            next_step = "resolve any TODO, write each `reference`, and run `kbuild verify`"
        else:
            files = start(out or file or Path())
            next_step = "run `kbuild verify`"
        try:
            _write_files(output, files, written)
            if adoption:
                _write_drafts(output, adoption, tries, written)
        finally:
            output.attach(InitSummary(written))
        if written:
            output.say(f"next: {next_step}")


def _write(path: Path, text: str, written: list[Path]) -> str:
    """Write a file unless it exists, since none is ever replaced. Return the status."""
    if os.path.lexists(path):
        return "kept"
    write_file(path, text.encode(errors="replace"))
    written.append(path.absolute())
    return "written"


def _write_files(output: Output, files: Sequence[NewFile], written: list[Path]) -> None:
    for file in files:
        output.status(_write(file.path, file.text, written), display_path(file.path))


def _write_drafts(output: Output, adoption: Adoption, tries: bool, written: list[Path]) -> None:
    from kbuild.cli.printers.init import print_draft
    from kbuild.deliver.adopt.recipe_text import recipe_text
    from kbuild.deliver.adopt.result import InitResult
    from kbuild.deliver.adopt.sizing import guess_the_rest
    from kbuild.deliver.adopt.trial import best_draft

    builder = opt.make_builder(None, None, None)
    with devices.open_worker(opt.DeviceName.cpu) as worker:
        for path, drafts in adoption.drafts.items():
            if tries and not os.path.lexists(path):
                draft = best_draft(drafts, adoption.project, builder, worker)
            else:
                draft = next(drafts)
                guess_the_rest(draft)
            status = _write(path, recipe_text(draft, path.parent), written)
            result = InitResult.of(path, draft, status)
            output.add(result)
            print_draft(output, result)
