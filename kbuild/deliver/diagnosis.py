"""What `kbuild doctor` says about this machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import CannotRun
from kbuild.base.results import INLINE
from kbuild.deliver.doctor import Prerequisite


@dataclass(frozen=True)
class PrerequisiteResult:
    status: str
    prerequisite: Prerequisite = field(metadata=INLINE)


@dataclass(frozen=True)
class Diagnosis:
    findings: Sequence[PrerequisiteResult]

    @classmethod
    def of(cls, prerequisites: Sequence[Prerequisite]) -> Diagnosis:
        return cls(
            [PrerequisiteResult("missing" if p.problem else "found", p) for p in prerequisites]
        )

    @property
    def errors(self) -> list[CannotRun]:
        """Only an essential prerequisite that is missing makes the command fail."""
        prerequisites = (finding.prerequisite for finding in self.findings)
        return [
            CannotRun(f"{each.name}: {each.problem}", hint=each.fix)
            for each in prerequisites
            if each.problem and each.essential
        ]
