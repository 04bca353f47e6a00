"""What `kbuild inspect` says about an artifact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.errors import KbuildError, UsageError, suggest
from kbuild.base.results import INLINE, OPTIONAL, status_of
from kbuild.build.inspection.listing import SourceLineCode, beside_source, ptx_code
from kbuild.build.inspection.subjects import InspectedArtifact
from kbuild.build.inspection.summary import KernelSummary, summarise
from kbuild.build.toolchain.sass import CodeLine
from kbuild.plan.config import Config
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.model import Recipe


@dataclass(frozen=True)
class LocalMemoryResult:
    file: Path | None
    line: int
    reason: str


@dataclass(frozen=True)
class InspectedKernel:
    name: str
    totals: Mapping[str, int] = field(metadata=INLINE)
    widths: Mapping[str, Mapping[int, int]] = field(metadata=INLINE)
    families: Mapping[str, Mapping[str, int]] = field(metadata=INLINE)
    local_memory: Sequence[LocalMemoryResult]
    listings: Mapping[str, Sequence[SourceLineCode]] = field(metadata=INLINE)  # by language


@dataclass(frozen=True, kw_only=True)
class InspectResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    version: str | None = field(default=None, metadata=OPTIONAL)
    key: str | None = None
    kernels: Sequence[InspectedKernel] = ()
    message: str | None = field(default=None, metadata=OPTIONAL)

    @classmethod
    def failure(cls, recipe: Recipe, config: Config | None, error: KbuildError) -> InspectResult:
        return cls(config=ConfigId.of(recipe, config), status=status_of(error), message=str(error))


@dataclass(frozen=True)
class Inspection:
    """One artifact, and those of its kernels that were asked for."""

    subject: InspectedArtifact
    kernels: Mapping[str, KernelSummary]  # by name

    def code(self, kernel: str, language: str) -> Sequence[CodeLine]:
        summary = self.kernels[kernel]
        if language == "sass":
            return summary.code
        return ptx_code(self.subject.artifact.ptx, summary.kernel.symbol)

    def facts(self, kernel: str) -> dict[str, str]:
        """Return each figure as text, which is empty for instructions that the kernel lacks."""
        summary = self.kernels[kernel]
        facts = {name: str(count) for name, count in summary.totals.items()}
        for kind, widths in summary.widths.items():
            facts[kind] = ", ".join(f"{count} x {bits}-bit" for bits, count in widths.items())
        for family, opcodes in summary.families.items():
            facts[family] = ", ".join(f"{count} x {opcode}" for opcode, count in opcodes.items())
        facts["tensor_core"] = facts["tensor_core"] or "none"
        return facts

    def result(self, languages: Sequence[str]) -> InspectResult:
        config = self.subject.config
        return InspectResult(
            config=ConfigId.of(config.recipe, config),
            status="ok",
            version=config.recipe.version,
            key=self.subject.key,
            kernels=[self._kernel_result(name, languages) for name in self.kernels],
        )

    def _kernel_result(self, name: str, languages: Sequence[str]) -> InspectedKernel:
        summary = self.kernels[name]
        causes = [
            LocalMemoryResult(cause.where.path, cause.where.line, cause.reason)
            for cause in summary.local_memory
        ]
        listings = {
            language: list(beside_source(self.code(name, language), self.subject.origin))
            for language in languages
        }
        return InspectedKernel(
            name, summary.totals, summary.widths, summary.families, causes, listings
        )


def inspect_kernels(subjects: Sequence[InspectedArtifact], name_part: str) -> list[Inspection]:
    """Summarise the kernels whose name contains `name_part`."""
    names = {kernel.name for subject in subjects for kernel in subject.artifact.kernels}
    if names and not any(name_part in name for name in names):
        raise UsageError(f"no kernel's name contains `{name_part}`", hint=suggest(name_part, names))
    inspections = []
    for subject in subjects:
        summaries = summarise(subject.artifact, subject.origin)
        kernels = {each.kernel.name: each for each in summaries if name_part in each.kernel.name}
        inspections.append(Inspection(subject, kernels))
    return inspections
