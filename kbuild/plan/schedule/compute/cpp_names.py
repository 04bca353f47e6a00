"""Give a recipe's values names in C++ that are as near to their own as is safe."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable

# A name with a capital letter may be a macro too, so it always gets a prefix.
_KEYWORDS_AND_MACROS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char16_t
    char32_t char8_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum errno
    explicit export extern false float for friend goto i386 if inline int linux long
    math_errhandling mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw
    true try typedef typeid typename typeof union unix unsigned using virtual void volatile wchar_t
    while xor xor_eq
"""
# kbuild/compute.cu.j2 and the lines that go into it use these.
_TEMPLATE_NAMES = """
    arrivals col column finds_positions finish first_row for_each_input for_each_own group held i kb
    leading_pointer load load_scalars load_shared merge merges number other own_buffers partials
    passes prefetch_scalars row row_after rows_on run scalars set_count shared span stage
    state_words visit walk with_cols with_short_rows with_small_strides
"""
_TAKEN = frozenset(f"{_KEYWORDS_AND_MACROS} {_TEMPLATE_NAMES}".split())


class Namer:
    def __init__(self) -> None:
        self._used: set[str] = set()
        self._of_owner: dict[Hashable, str] = {}

    def name(self, hint: str, owner: Hashable = None) -> str:
        """Return a new name, or the one that `owner` already has."""
        if owner in self._of_owner:
            return self._of_owner[owner]
        base = "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"^(compute|reduction)\.", "", hint)))
        if base in _TAKEN or not re.fullmatch(r"[a-z][a-z0-9_]*", base):
            base = f"v_{base}"
        numbered = (f"{base}{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([base], numbered) if each not in self._used)
        self._used.add(name)
        if owner is not None:
            self._of_owner[owner] = name
        return name
