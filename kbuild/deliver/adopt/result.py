"""Writing the files that `kbuild init` drafted, and what it says about them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.results import INLINE
from kbuild.build.toolchain.cpp import KernelDeclaration
from kbuild.deliver.adopt.project import NewFile
from kbuild.plan.config_id import ConfigId


@dataclass(frozen=True)
class InitResult:
    """One kernel's drafted recipe."""

    config: ConfigId = field(metadata=INLINE)
    status: str  # "written", or "kept" if the file already existed
    kernel: str
    parameters: Sequence[str]
    path: Path

    @classmethod
    def of(cls, path: Path, kernel: KernelDeclaration, status: str) -> InitResult:
        config = ConfigId(path.stem, {}, {}, None)
        return cls(config, status, kernel.name, kernel.parameters, path.absolute())


@dataclass(frozen=True)
class InitSummary:
    files: Sequence[Path]  # those that were written


def write_draft(draft: NewFile, write: Callable[[Path, bytes], object]) -> str:
    """Write `draft` unless its file exists, which is never replaced. Return the status."""
    if os.path.lexists(draft.path):
        return "kept"
    write(draft.path, draft.text.encode(errors="replace"))
    return "written"
