"""Cases that kbuild adds for a recipe's strides, optional buffers and scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from kbuild.measure.verify.edges import PlanFor, largest_buffer
from kbuild.measure.verify.neighbours import resized
from kbuild.plan.config import Config
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Arg, Case, Data
from kbuild.runtime.rounding import round_up
from kbuild.runtime.strides import stride_name

PADDED = "padded strides"
MISALIGNED = "misaligned strides"
TRANSPOSED = "transposed strides"
ZERO = "zero strides"
ABSENT = "absent buffers"
GIVEN = "given buffers"
OTHER_VALUE = "other values than the defaults"
NOT_NEUTRAL = "other values than 0 and 1"

VECTOR_BYTES = 16
_ALIGNMENTS = (VECTOR_BYTES, 256)  # of a padded stride; the second is for a stricter `require`
_SMALL_ELEMENTS = 1 << 16  # A case with no larger buffer is quick enough to be varied in all ways.
_MOST_ELEMENTS = 1 << 20
_MOST_BASES = 5
_LENGTHS = (2, 129)  # of an axis: its stride then matters, and then it is likely to span two tiles
_SMALL_DEFAULT = 1 / 16  # One below this, such as an epsilon, has too little effect to be seen.
_VISIBLE = 0.1875

Item = TypeVar("Item")
MayRepeat = Callable[[Plan], Collection[str]]  # gives the buffers that can have a stride of 0


class Variation(NamedTuple):
    kind: str  # what the case is added for
    case: Case


class _Stride(NamedTuple):
    buffer: str
    axis: int

    @property
    def name(self) -> str:
        return stride_name(self.buffer, self.axis)


def variations(
    plans: Sequence[Plan],
    fixed: Collection[str],
    plan_for: PlanFor,
    may_repeat: MayRepeat,
    is_thorough: bool,
) -> Iterator[Variation]:
    """Vary some of `plans`, which have passed, in all that is not `fixed`.

    Each gets all changes of a kind at once. If `is_thorough`, the first also gets each alone.
    """
    for position, base in enumerate(choose_bases(plans)):
        varier = _Varier(base, fixed, plan_for)
        for kind, plan in varier.all(may_repeat(base), is_thorough and position == 0):
            yield Variation(kind, plan.case)


def with_padded_strides(base: Plan, excess: int, fixed: Collection[str], plan_for: PlanFor) -> Plan:
    """Make each stride that the recipe reads `excess` elements over a multiple of 16 bytes."""
    varier = _Varier(base, fixed, plan_for)
    return varier.padded(varier.strides, excess)


def resized_like(base: Plan, dimension: str, least: int, plan_for: PlanFor) -> Plan | None:
    """Return `base` at another size. If it has strides, they are padded for that size."""
    plan = resized(base, dimension, least, plan_for)
    strided = [buffer for buffer in base.arguments if buffer.strides]
    if plan is None or not strided:
        return plan
    return with_padded_strides(plan, max(strided[0].element_strides) % 2, (), plan_for)


def identity(plan: Plan) -> object:
    """It is equal for cases that give the same call, as any strides of an axis of length 1 do."""
    layout_names = plan.config.recipe.layout_names
    others = {name: value for name, value in plan.case.items() if name not in layout_names}
    return describe(others), *((buffer.name, buffer.strides) for buffer in plan.arguments)


def choose_bases(plans: Sequence[Plan]) -> list[Plan]:
    """Choose a few small plans which together take as many of the kernels' paths as can be seen."""

    def rank(plan: Plan) -> tuple[bool, bool, int]:
        sizes = [int(plan.values[name]) for name in plan.config.recipe.dimensions]
        has_strides = any(buffer.strides for buffer in plan.arguments)
        has_own_data = any(isinstance(value, Data) for value in plan.case.values())
        return min(sizes, default=2) < 2, has_strides or has_own_data, largest_buffer(plan)

    ranked = sorted((plan for plan in plans if plan.launches), key=rank)
    bases: list[Plan] = []
    covered: set[object] = set()
    for limit in (_SMALL_ELEMENTS, _MOST_ELEMENTS):
        pool = [plan for plan in ranked if rank(plan)[:2] == rank(ranked[0])[:2]]
        pool = [plan for plan in pool if largest_buffer(plan) <= limit]
        while pool and len(bases) < _MOST_BASES - (limit == _SMALL_ELEMENTS):
            # A large case is worth its time only for a kernel or a cluster that is new.
            traits = _traits if limit == _SMALL_ELEMENTS else _launch_traits
            best = max(pool, key=lambda plan: len(traits(plan) - covered))
            if traits(best) <= covered:
                break
            covered |= _traits(best)
            bases.append(best)
    return bases or ranked[:1]


def _launch_traits(plan: Plan) -> set[object]:
    launches = {(launch.kernel, launch.spec.call.where) for launch in plan.launches}
    return {*launches, any(math.prod(launch.cluster) > 1 for launch in plan.launches)}


def _traits(plan: Plan) -> set[object]:
    """Return the facts about a plan on which a kernel may branch."""
    traits = _launch_traits(plan)
    traits.update(item for item in plan.values.items() if type(item[1]) is bool)
    threads = max(math.prod(launch.block) for launch in plan.launches)
    for launch in plan.launches:
        traits.update((launch.kernel, axis) for axis, size in enumerate(launch.grid) if size > 1)
    for buffer in (each for each in plan.arguments if each.shape):
        for axis in plan.config.recipe.strided_axes.get(buffer.name, ()):
            length = buffer.shape[axis]
            traits.update((buffer.name, axis, least) for least in _LENGTHS if length >= least)
        row = buffer.shape[-1]
        has_whole_vectors = row * buffer.dtype.size % VECTOR_BYTES == 0
        traits.add((buffer.name, has_whole_vectors, "short"))
        if row > threads:  # which also tries all that a short row does
            traits.add((buffer.name, has_whole_vectors, "long"))
    return traits


class _Varier:
    def __init__(self, base: Plan, fixed: Collection[str], plan_for: PlanFor) -> None:
        self._base = base
        self._plan_for = plan_for
        recipe = base.config.recipe
        strides = (
            _Stride(name, axis)
            for name, axes in recipe.strided_axes.items()
            for axis in reversed(axes)  # an outer stride is padded from the inner ones
            if name in base.buffers
        )
        self.strides = [stride for stride in strides if stride.name not in fixed]
        optional = (arg.given_name for arg in recipe.args if arg.is_optional)
        self._optional = [name for name in optional if name not in fixed]
        self._defaults = {
            name: values
            for name, arg in recipe.scalars.items()
            if name not in fixed and (values := other_values(arg, base.config))
        }
        self._free_scalars = [name for name in recipe.scalars if name not in fixed]

    def _is_neutral(self, name: str) -> bool:
        """Return whether a scalar shapes a buffer, and yet every case makes it 0, or else 1.

        A padding of 0 or a step of 1 hides a wrong use of it.
        """
        base, recipe = self._base, self._base.config.recipe
        value = base.values[name]
        if type(value) is not int or value not in (0, 1) or name in recipe.dimensions:
            return False
        if any(case.get(name) != value for case in recipe.cases):
            return False
        other = self._plan_for({**base.case, name: value + 1})
        return bool(other and any(other.buffers[b.name].shape != b.shape for b in base.arguments))

    def all(self, repeating: Collection[str], is_thorough: bool) -> Iterator[tuple[str, Plan]]:
        """Yield each variation. One that the recipe does not allow comes as the base itself."""

        def subsets(items: Sequence[Item]) -> list[Sequence[Item]]:
            return [*([item] for item in items if is_thorough), items]

        for strides in subsets(self.strides):
            yield PADDED, self.padded(strides, excess=0)
            yield MISALIGNED, self.padded(strides, excess=1)
        if largest_buffer(self._base) <= _SMALL_ELEMENTS or is_thorough:
            repeatable = [s for s in self.strides if s.buffer in repeating]
            for strides in subsets(repeatable):
                yield ZERO, self._with({stride.name: [0] for stride in strides})
            for names in subsets(list(dict.fromkeys(s.buffer for s in self.strides))):
                yield TRANSPOSED, self._transposed(names)
        for names in subsets(self._optional):
            yield ABSENT, self._with_given(names, False)
        yield GIVEN, self._with_given(self._optional, True)
        for names in subsets(list(self._defaults)):
            yield OTHER_VALUE, self._with({name: self._defaults[name] for name in names})
        neutral = [name for name in self._free_scalars if self._is_neutral(name)]
        for names in subsets(neutral):
            yield NOT_NEUTRAL, self._with({n: [int(self._base.values[n]) + 1] for n in names})

    def _with(self, options: Mapping[str, Sequence[Value]], plan: Plan | None = None) -> Plan:
        """Bind each name to the first of its options that the recipe allows, if there is one."""
        plan = plan or self._base
        first_choices = {name: values[0] for name, values in options.items()}
        if at_once := self._plan_for({**plan.case, **first_choices}):
            return at_once
        for name, values in options.items():
            case = plan.case
            plan = next(filter(None, (self._plan_for({**case, name: v}) for v in values)), plan)
        return plan

    def _with_given(self, names: Sequence[str], is_given: bool) -> Plan:
        changed = [name for name in names if self._base.values[name] != is_given]
        return self._with({name: [is_given] for name in changed})

    def padded(self, strides: Sequence[_Stride], excess: int) -> Plan:
        """Make each stride `excess` elements over a multiple of 16 bytes, and unlike the others."""
        plan = self._base
        taken: list[int] = []
        for stride in strides:
            options = _padded_strides(plan.buffers[stride.buffer], stride.axis, excess, taken)
            plan = self._with({stride.name: options}, plan)
            taken.append(int(plan.values[stride.name]))
        if plan is self._base and strides:  # `require` may insist that they are all equal
            buffer = plan.buffers[strides[0].buffer]
            common = _padded_strides(buffer, strides[0].axis, excess, [])[0]
            return self._plan_for({**plan.case, **{s.name: common for s in strides}}) or plan
        return plan

    def _transposed(self, names: Sequence[str]) -> Plan:
        """Lay out each buffer with the axes whose strides are read in the opposite order."""
        bindings = {}
        for name in names:
            shape = self._base.buffers[name].shape
            axes = sorted(stride.axis for stride in self.strides if stride.buffer == name)
            inner = math.prod(shape[axes[-1] + 1 :])
            for before, axis in zip([-1, *axes], axes if len(axes) > 1 else (), strict=False):
                bindings[stride_name(name, axis)] = inner * math.prod(shape[: before + 1])
        return self._plan_for({**self._base.case, **bindings}) or self._base


def _padded_strides(buffer: Buffer, axis: int, excess: int, taken: Collection[int]) -> list[int]:
    inner = zip(buffer.shape[axis + 1 :], buffer.element_strides[axis + 1 :], strict=True)
    least = max((length * stride for length, stride in inner), default=1) + 1
    options = []
    for alignment in _ALIGNMENTS:
        step = alignment // buffer.dtype.size
        stride = round_up(least, step) + excess
        while stride in taken:
            stride += step
        options.append(stride)
    return options


def other_values(scalar: Arg, config: Config) -> list[Value]:
    """Return values to try in place of a scalar's default, the safest first.

    They are near the default or between it and 0, so that a probability stays one.
    """
    default = scalar.default
    dtype = config.dtype(scalar)
    if default is None or scalar.name in config.recipe.dimensions:
        return []
    if dtype.kind == "bool":
        return [not default]
    if dtype.kind != "float":
        return [default - 1, default + 1] if default > 1 else [default + 1, default - 1]
    if not math.isfinite(default):
        return [math.copysign(0.75, default)]
    near: list[Value] = [0.75 * default, 1.5 * default] if default else []
    return [math.copysign(_VISIBLE, default), *near] if abs(default) < _SMALL_DEFAULT else near
