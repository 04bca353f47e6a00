"""Choose values for a draft's inputs that meet its conditions."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import re
from collections.abc import Iterator
from functools import cached_property

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt.draft import Draft, Numbers
from kbuild.deliver.adopt.terms import parsed
from kbuild.recipe.expr import Value, evaluate

# Inputs with such names are seldom large. Those of the first kind choose what the kernel does.
_OPTION = re.compile(
    r"(?i)(.*_)?(mode|type|flag|act|offset|seed|start)(_.*)?|(is|has|use|do)_.*|first.*"
)
_SMALL = re.compile(
    r"(?i).*(pad|dilat|radius|ksize|factor(?!s)|_ratio|kernel_?(size|[hwxydlt])).*"
    r"|(stride|up|down)_?[hwxyd]|[ksdp][hw]"
)
_OF_WINDOW = re.compile(r"(?i)strides?(_?[lt])?|size|.*groups?(_size)?")  # small in a convolution
# These are a tensor's sizes, or counts, whatever other words their names have.
_AXIS = re.compile(r".*_(size\d|numel|rows|cols)_*|num_.*")
_THREADS = re.compile(r"(?i).*(threads_?per_?block|block_?(size|dim)).*|(n|num_)?threads")
_STRIDE = re.compile(r"(?i).*(stride|pitch|line_?size).*|ld_?[a-z]{0,3}")
_LARGEST_HINT = 16  # A larger value in the file is only the size at which its author ran it.
_REPAIRS = (
    *range(1, 65),
    *range(96, 1025, 32),
    *(2**n + k for n in range(10, 15) for k in (0, 32)),
)
_LONG_SIZES = tuple(3 * 2**n + 5 for n in range(6, 17))
_MOST_FIXES = 80  # that are compared, when each breaks another condition
ATTEMPTS = 12  # to find values at which the kernel runs
_ALIGNED_STRIDE = 64
_SMS = 132
_BENCH_ELEMENTS = 1 << 24


class Sampler:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._random = random.Random(0)

    def value(self, text: str, numbers: Numbers) -> Value:
        draft = self._draft
        lets: dict[str, Value] = {}

        def look_up(name: str) -> Value:
            if name in draft.lets:
                if name not in lets:
                    lets[name] = evaluate(parsed(draft.lets[name]), look_up)
                return lets[name]
            choices = draft.variants.get(name) or draft.params.get(name)
            return choices[0] if choices else numbers.get(name, _SMS if "." in name else 1)

        return evaluate(parsed(text), look_up)

    def size(self, sizes: list[str], numbers: Numbers) -> int:
        """Return a product of expressions, or 0 if it has no value."""
        with contextlib.suppress(KbuildError):
            return math.prod(int(self.value(each, numbers)) for each in sizes)
        return 0

    def _holds(self, condition: str, numbers: Numbers) -> bool:
        with contextlib.suppress(KbuildError):
            return bool(self.value(condition, numbers))
        return False

    def _broken(self, numbers: Numbers) -> list[str]:
        draft = self._draft
        sizes = [*draft.launch["grid"], *draft.launch["block"]]
        sizes += (size for each in draft.buffers for size in each.host_sizes)
        conditions = [*draft.require, *(f"({size}) > 0" for size in dict.fromkeys(sizes))]
        return [each for each in conditions if not self._holds(each, numbers)]

    def inputs_of(self, text: str) -> set[str]:
        names = parsed(text).names
        through_lets = (
            self.inputs_of(self._draft.lets[n]) for n in names & self._draft.lets.keys()
        )
        return set(names & self._draft.inputs.keys()).union(*through_lets)

    def inputs_of_launch(self) -> set[str]:
        sizes = (size for each in self._draft.launch.values() for size in each)
        return set[str]().union(*map(self.inputs_of, sizes))

    def repaired(self, numbers: Numbers, kept: str = "") -> Numbers | None:
        """Return nearby values that meet the conditions. `kept` changes only if it must."""
        for _ in range(len(self._draft.inputs) + len(self._draft.require) + 2):
            broken = self._broken(numbers)
            if not broken:
                return numbers
            names = sorted(self.inputs_of(broken[0]), key=lambda name: (name == kept, name))
            changes = (
                {**numbers, name: value}
                for name in names
                for value in self._alternatives(name, numbers[name])
            )
            fixes = itertools.islice((n for n in changes if self._holds(broken[0], n)), _MOST_FIXES)
            fixed, fewest = None, math.inf
            for each in fixes:
                count = len(self._broken(each))
                if count < fewest:
                    fixed, fewest = each, count
                if count < len(broken):
                    break
            if fixed is None:
                return None
            numbers = fixed
        return None

    def _alternatives(self, name: str, value: int) -> list[int]:
        if self._draft.inputs[name].is_flag:
            return [1 - value]
        larger = sorted({*range(value + 1, value + 33), *(n for n in _REPAIRS if n > value)})
        return [*larger, *(each for each in reversed(_REPAIRS) if each < value), 0]

    def depends_on(self, text: str, name: str) -> bool:
        """Return whether an expression uses an input or a let, itself or through other lets."""
        names, lets = parsed(text).names, self._draft.lets
        return name in names or any(self.depends_on(lets[n], name) for n in names & lets.keys())

    @cached_property
    def _has_window(self) -> bool:
        """Whether it seems to be a convolution or a pooling, whose stride is not a buffer's."""
        return any(re.search("(?i)pad|dilat|kernel|ksize", each) for each in self._draft.inputs)

    def is_stride(self, name: str) -> bool:
        is_named_so = bool(_STRIDE.fullmatch(name)) and not self._has_window
        return is_named_so or self._draft.inputs[name].is_stride

    def is_option(self, name: str) -> bool:
        """Return whether an input probably chooses what the kernel does."""
        each = self._draft.inputs[name]
        is_named_so = bool(_OPTION.fullmatch(name)) and not _AXIS.fullmatch(name)
        return each.is_flag or each.hint == 0 or is_named_so

    def _is_small(self, name: str) -> bool:
        return bool(_SMALL.fullmatch(name)) or (
            self._has_window and bool(_OF_WINDOW.fullmatch(name))
        )

    def is_size(self, name: str) -> bool:
        """Return whether an input may well be large."""
        each = self._draft.inputs.get(name)
        if each is None or (each.hint is not None and each.hint <= 1):
            return False
        return each.is_range or not (self.is_option(name) or self._is_small(name))

    def _has_small_hint(self, name: str) -> bool:
        hint = self._draft.inputs[name].hint
        return hint is not None and hint <= _LARGEST_HINT

    def _first_value(self, name: str, attempt: int) -> int:
        each = self._draft.inputs[name]
        if each.hint is not None and each.hint <= _LARGEST_HINT:
            return each.hint
        if self.is_option(name) and not each.is_range:
            return attempt % 2
        if self._is_small(name) and not each.is_range and attempt < ATTEMPTS - 3:
            return 2 if re.search("(?i)^k|_k|radius|^size|factor", name) else 1
        if _THREADS.fullmatch(name) and name in self._draft.launch["block"]:
            return 64
        if self.is_stride(name) and attempt >= ATTEMPTS // 2:
            return _ALIGNED_STRIDE
        count = sum(map(self.is_size, self._draft.inputs))
        if attempt == 2:
            return self._random.choice((4, 8) if count > 4 else (8, 16))
        if attempt == 3:
            return self._random.choice((2, 6) if count > 4 else (6, 10, 12))
        if attempt >= 4:
            return self._random.choice((2, 4, 8, 32, 64) if count > 3 else (32, 64, 128, 256))
        return self._random.randint(2, 5) if count > 4 else self._random.randint(5, 13)

    def starts(self, attempts: int) -> Iterator[Numbers]:
        """Yield small values first, and then rounder and larger ones."""
        seen = []
        for attempt in range(attempts):
            drawn = {name: self._first_value(name, attempt) for name in self._draft.inputs}
            numbers = self.repaired(drawn)
            if numbers is not None and numbers not in seen:
                seen.append(numbers)
                yield numbers

    def _is_at_its_limit(self, name: str, base: Numbers) -> bool:
        larger = self.repaired({**base, name: base[name] + 1}, name)
        return larger is None or larger[name] <= base[name]

    def around(self, base: Numbers) -> Iterator[Numbers]:
        """Yield values that differ from `base` in one input, and then some that differ in all."""
        seen = [base]
        sizes = [name for name in self._draft.inputs if self.is_size(name)]
        small = [name for name in self._draft.inputs if self._is_small(name)]
        large = (2, 37, 302, 1101) if len(sizes) <= 3 else (70,)
        changes = [(name, base[name] + step) for name in sizes for step in (1, *large)]
        changes += [(name, base[name] + 1) for name in small]
        for name in (each for each in sizes if self._is_at_its_limit(each, base)):
            changes += [(name, max(1, each)) for each in (base[name] - 1, base[name] // 2)]
        changes += [(name, 2 * base[name]) for name in sizes if base[name] >= 32]
        drawn = [({**base, name: value}, name) for name, value in changes]
        for _ in range(2):
            drawn.append(({**base, **{n: base[n] + self._random.randint(1, 4) for n in sizes}}, ""))
        for name in sizes if 1 < len(sizes) <= 3 else ():  # One input may matter only to another.
            drawn.append(({**base, **{n: 2 * base[n] for n in sizes}, name: 601}, name))
        for name in sizes if len(sizes) > 3 else ():  # A count of threads is cheap to make large.
            if self._draft.launch["grid"][0].removeprefix("min(").startswith(f"cdiv({name},"):
                drawn.append(({**base, name: 1101}, name))
        for _ in range(3):  # A formula that fits the runs near `base` by chance will not fit these.
            spread = {n: self._random.randint(2, 7 if len(sizes) > 4 else 24) for n in sizes}
            drawn.append(
                ({**base, **spread, **{n: base[n] + self._random.randint(0, 2) for n in small}}, "")
            )
        for changed, name in drawn:
            numbers = self.repaired(changed, name)
            if numbers is not None and numbers not in seen:
                seen.append(numbers)
                yield numbers

    def with_more_blocks(self, tried: list[Numbers]) -> Iterator[Numbers]:
        """A block may cover so much that none of the `tried` values needs a second one."""
        base = tried[0]
        for axis in self._draft.launch["grid"]:
            counts = {self.size([axis], each) for each in tried}
            names = sorted(filter(self.is_size, self.inputs_of(axis))) if len(counts) == 1 else []
            for name in names:
                grown = (self.repaired({**base, name: each}, name) for each in _LONG_SIZES)
                beyond = (each for each in grown if each and self.size([axis], each) not in counts)
                yield from itertools.islice(beyond, 2)

    def larger(self, base: Numbers) -> Iterator[Numbers]:
        """Yield ever larger values, until a buffer is large enough to be timed."""
        draft = self._draft
        numbers = dict(base)
        fixed = set().union(
            *map(self.inputs_of, [*draft.launch["block"], *draft.launch.get("smem", ())])
        )
        sizing = set().union(*(self.inputs_of(s) for each in draft.buffers for s in each.sizes))
        growing = [name for name in draft.inputs if self.is_size(name) and name in sizing - fixed]
        growing = [name for name in growing if not self._has_small_hint(name)]
        for _ in range(24):
            for name in growing:
                if any(self.size(each.sizes, numbers) >= _BENCH_ELEMENTS for each in draft.buffers):
                    return
                doubled = {**numbers, name: 1 << numbers[name].bit_length()}
                if not self._broken(doubled):
                    numbers = doubled
                    yield numbers
