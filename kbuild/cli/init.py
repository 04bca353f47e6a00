"""`kbuild init`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import display_path
from kbuild.cli import options as opt
from kbuild.cli.output import Report, write_file


def init(
    file: Annotated[
        Path | None, typer.Argument(help="A .cu file to draft recipes for.", show_default=False)
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this kernel. May be repeated.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write.")] = None,
    as_json: opt.Json = False,
) -> None:
    """Start a project; or list a file's kernels, and draft a recipe for each."""
    from kbuild.deliver.adopt.project import adopt, start

    with Report(as_json) as report:
        is_folder = file is None or file.is_dir()
        files = (
            adopt(file, kernel or (), out)
            if file and not is_folder
            else start(out or file or Path())
        )
        report.extra["files"] = written = []
        for each in files:
            status = "kept" if os.path.lexists(each.path) else "written"
            if status == "written":
                written.append(write_file(each.path, each.text.encode(errors="replace")).absolute())
            report.status(status, display_path(each.path) + f"  {each.kernel}" * bool(each.kernel))
            if each.kernel:
                known: dict[str, object] = {
                    "recipe": each.path.stem,
                    "variants": {},
                    "params": {},
                    "arch": None,
                }
                facts = {"kernel": each.kernel.name, "parameters": each.kernel.parameters}
                report.results.append(
                    {**known, "status": status, **facts, "path": each.path.absolute()}
                )
        if written:
            report.say(f"next: {'settle each TODO, and ' * (not is_folder)}run `kbuild verify`")
