"""Cases with misaligned pointers, and the least alignment with which a kernel works."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from kbuild.device.protocol import MisalignedAccess
from kbuild.measure.verify.edges import PlanFor
from kbuild.measure.verify.neighbours import QUICK, cost, powers_of_two, with_alignments
from kbuild.measure.verify.trials import Trial
from kbuild.measure.verify.variations import VECTOR_BYTES, Variation, choose_bases
from kbuild.plan.plan import Plan

MISALIGNED_POINTERS = "misaligned pointers"


def is_misaligned_access(trial: Trial) -> bool:
    return isinstance(trial.error, MisalignedAccess)


def needed_alignments(trials: Iterable[Trial]) -> dict[str, int]:
    """Return the alignment, in bytes, below which each buffer made one of these trials fault."""
    needed: dict[str, int] = {}
    for trial in trials:
        for name, alignment in trial.alignments.items():
            needed[name] = max(alignment, needed.get(name, 0))
    return needed


def requirement(alignments: Mapping[str, int]) -> str:
    """Return the line of a recipe that rules out any lesser alignment."""
    tests = ", ".join(f'"{name}.alignment >= {least}"' for name, least in alignments.items())
    return f"require = [{tests}]"


def misaligned_cases(
    plans: Sequence[Plan], fixed: Collection[str], plan_for: PlanFor, is_thorough: bool
) -> Iterator[Variation]:
    """Move the buffers of some of `plans`, which have passed, off their alignment.

    The buffers move together. Where every row is whole vectors, so that a kernel is likeliest to
    load those, one case also moves each buffer alone, and all by half a vector.
    """
    bases = choose_bases(plans)
    likeliest = max(bases, key=_rank_for_vectors, default=None)
    for base in bases:
        least = _least_allowed(base, fixed, plan_for)
        choices = [least]
        if is_thorough and base is likeliest:
            choices += [{name: alignment} for name, alignment in least.items()]
            choices.append({name: max(each, VECTOR_BYTES // 2) for name, each in least.items()})
        for alignments in filter(None, choices):
            yield Variation(MISALIGNED_POINTERS, with_alignments(base, alignments))


def _rank_for_vectors(plan: Plan) -> tuple[int, int]:
    rows = [buffer.shape[-1] * buffer.dtype.size for buffer in plan.arguments if buffer.shape]
    return sum(row % VECTOR_BYTES == 0 for row in rows), -abs(cost(plan) - QUICK // 4)


def _least_allowed(base: Plan, fixed: Collection[str], plan_for: PlanFor) -> dict[str, int]:
    """Return the least alignment that the recipe allows for each buffer, if that is any less."""
    least = {}
    for buffer in base.arguments:
        if buffer.name in fixed or not buffer.size:
            continue
        for alignment in powers_of_two(buffer.dtype.size, VECTOR_BYTES):
            if plan_for(with_alignments(base, {buffer.name: alignment})):
                least[buffer.name] = alignment
                break
    return least
