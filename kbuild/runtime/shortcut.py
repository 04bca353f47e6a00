"""A function for one form of call: all that a repeated call runs.

It is written out as source, since a loop over the arguments would double its time. The text
holds only numbered variables, and nothing of a user's.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.runtime.arrays import Library, handle_of

MOST_KEPT = 2048  # plans
_ABSENT = object()
_SOURCE = """
def key_of({given}):
    {addresses}
    return ({key}), ({rest})

def call({defaults}/, *more, stream=None, **named):
    if more or named{type_differs}:
        given = [each for each in ({given}) if each is not ABSENT]
        return dispatch(*given, *more, stream=stream, **named)
    try:
        {addresses}
        found = last[0]
        if not (found and found[0]({arrays}) and found[1] == ({rest})):
            found = ready[{key}]
            last[0] = found[0] and found
    except (KeyError, RuntimeError):
        return afresh(({given}), stream)
    _, _, lock, pack, slots, enqueue, current_stream, using, {makers} = found
    if stream is not None and {allocates}:
        with using(stream):
            return call({given})
    {allocations}
    handle = current_stream() if stream is None else handle_of(stream)
    try:
        with lock:
            pack(slots, 0, {values})
            enqueue(handle)
    except (error, OverflowError):
        return afresh(({given}), stream)  # which names the scalar that does not fit
    return {results}
"""


class Passed(NamedTuple):
    type: type
    library: Library | None  # None unless it is an array
    is_planned: bool


class Shortcut:
    def __init__(
        self,
        passed: Sequence[Passed],
        allocated: int,
        results: Sequence[int],
        dispatch: Callable[..., Any],
        afresh: Callable[[tuple[Any, ...], Any], Any],
    ) -> None:
        """`results` are positions among what is passed and then allocated."""
        given = [f"a{index}" for index in range(len(passed))]
        made = [f"a{index}" for index in range(len(passed), len(passed) + allocated)]
        maker = next(each.library for each in passed if each.library)
        arrays, addresses, traits, rest, values = [], [], [], [], []
        for name, each in zip(given, passed, strict=True):
            if each.library:
                addresses.append(f"p{name} = {each.library.address.format(name)}")
                arrays.append(name)
                traits.append(each.library.traits.format(name))
                rest.append(f"p{name} & 255")
            rest += [name] * each.is_planned
            values += [f"p{name}" if each.library else name] * (each.type is not type(None))
        source = _SOURCE.format(
            given="".join(f"{name}, " for name in given),
            defaults="".join(f"{name}=ABSENT, " for name in given),
            type_differs="".join(f" or type({name}) is not T{name}" for name in given),
            addresses="; ".join(addresses),
            arrays=", ".join(arrays),
            key=", ".join([*traits, *rest]),
            rest="".join(f"{each}, " for each in rest),
            makers="".join(f"make_{name}, " for name in made),
            allocates=bool(made),
            allocations="; ".join(f"{name} = make_{name}()" for name in made),
            values=", ".join([*values, *map(maker.address.format, made)]),
            results=", ".join(f"a{index}" for index in results) or None,
        )
        self._ready: dict[object, tuple[Any, ...]] = {}
        scope: dict[str, Any] = {f"T{n}": each.type for n, each in zip(given, passed, strict=True)}
        scope |= {"ABSENT": _ABSENT, "error": struct.error, "handle_of": handle_of}
        scope |= {"ready": self._ready, "last": [None], "dispatch": dispatch, "afresh": afresh}
        exec(compile(source, "<kbuild call>", "exec"), scope)
        self._key_of, self.call = scope["key_of"], scope["call"]
        self._libraries = [each.library for each in passed]

    def add(self, given: Sequence[Any], *prepared: object) -> None:
        """`prepared` is what `call` unpacks, and serves every call that is like this one."""
        arrays = [each for each, library in zip(given, self._libraries, strict=True) if library]
        library, *others = set(filter(None, self._libraries))
        key, rest = self._key_of(*given)
        if len(self._ready) >= MOST_KEPT:
            self._ready.clear()
        self._ready[key] = (None if others else library.matcher(arrays), rest, *prepared)
