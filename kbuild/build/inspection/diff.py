"""How the kernels of two artifacts differ, for `kbuild inspect --diff`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kbuild.base.results import INLINE, OPTIONAL
from kbuild.build.inspection.listing import code_difference
from kbuild.build.inspection.result import Inspection


@dataclass(frozen=True)
class KernelDiff:
    old: str | None  # None for a kernel that was added
    new: str | None  # None for a kernel that was removed
    changed: Sequence[str] | None = field(default=None, metadata=OPTIONAL)  # the figures' names
    same_code: bool | None = field(default=None, metadata=OPTIONAL)
    patches: Mapping[str, Sequence[str]] = field(default_factory=dict, metadata=INLINE)


@dataclass(frozen=True)
class ArtifactDiff:
    diff: Sequence[KernelDiff]


def compare_artifacts(old: Inspection, new: Inspection, languages: Sequence[str]) -> ArtifactDiff:
    pairs = [(name, name) for name in old.kernels if name in new.kernels]
    removed = [name for name in old.kernels if name not in new.kernels]
    added = [name for name in new.kernels if name not in old.kernels]
    # A param may be a template argument, and so part of the name. Pair such kernels too.
    for name in list(removed):
        template = name.partition("<")[0]
        if renamed := next((other for other in added if other.partition("<")[0] == template), None):
            pairs.append((name, renamed))
            removed.remove(name)
            added.remove(renamed)

    def compare(old_name: str, new_name: str) -> KernelDiff:
        before, after = old.facts(old_name), new.facts(new_name)
        old_sass = [line.text for line in old.code(old_name, "sass")]
        new_sass = [line.text for line in new.code(new_name, "sass")]
        patches = {
            language: code_difference(old.code(old_name, language), new.code(new_name, language))
            for language in languages
        }
        changed = [fact for fact in before if before[fact] != after[fact]]
        return KernelDiff(old_name, new_name, changed, old_sass == new_sass, patches)

    kernels = [compare(old_name, new_name) for old_name, new_name in pairs]
    kernels += [KernelDiff(name, None) for name in removed]
    kernels += [KernelDiff(None, name) for name in added]
    return ArtifactDiff(kernels)
