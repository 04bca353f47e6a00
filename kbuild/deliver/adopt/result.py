"""What `kbuild init` says about the files that it drafted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.results import INLINE
from kbuild.build.toolchain.cpp import KernelDeclaration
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
