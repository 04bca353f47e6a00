"""The options that make a `replay:` command run a case just as this command ran it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.plan.lock.entries import Locks
from kbuild.plan.selection import Selection


def replay_options(
    selection: Selection,
    device: str,
    compiler: str | None,
    target: str | None,
    cache_dir: Path | None,
    sanitize: bool = False,
) -> list[str]:
    words = ["--device", device]
    for option, value in (
        ("--compiler", compiler),
        ("--target", target),
        ("--cache-dir", cache_dir),
    ):
        if value:
            words += [option, str(value)]
    # A replay sets every param, and that makes kbuild ignore the lock. A recipe whose lock entries
    # only choose a schedule may have no param to set, so it needs --no-lock.
    with suppress(KbuildError):
        if any(entry.schedule for recipe in selection.recipes for entry in Locks().entries(recipe)):
            words.append("--no-lock")
    if sanitize:
        words.append("--sanitize")
    return words
