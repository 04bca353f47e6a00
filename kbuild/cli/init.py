"""`kbuild init`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import display_path
from kbuild.cli import options as opt
from kbuild.cli.output import Output, write_file


def init(
    file: Annotated[
        Path | None, typer.Argument(help="A .cu file to draft recipes for.", show_default=False)
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this kernel. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the files.")
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Start a project, or draft a recipe for each kernel of a .cu file."""
    from kbuild.deliver.adopt.project import adopt, start
    from kbuild.deliver.adopt.result import InitResult, InitSummary, write_draft

    with Output(as_json) as output:
        if file and not file.is_dir():
            drafts = adopt(file, kernel or (), out)
            next_step = "resolve each TODO, and run `kbuild verify`"
        else:
            drafts = start(out or file or Path())
            next_step = "run `kbuild verify`"
        written = []
        try:
            for draft in drafts:
                status = write_draft(draft, write_file)
                if status == "written":
                    written.append(draft.path.absolute())
                output.status(status, f"{display_path(draft.path)}  {draft.kernel or ''}")
                if draft.kernel:
                    output.add(InitResult.of(draft.path, draft.kernel, status))
        finally:
            output.attach(InitSummary(written))
        if written:
            output.say(f"next: {next_step}")
