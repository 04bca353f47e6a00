"""The quick path for calls on torch or CuPy arrays, once one such call has been checked in full.

Each form of call gets a function that is written out as source, since a loop over the arguments
would double its time. The text holds only numbered variables, and nothing of a user's.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .arrays import Library, handle_of
from .binding import Binding
from .errors import ArgumentError
from .launcher import Launcher
from .work import ALIGNMENT, Work

MOST_SHAPES_KEPT = 2048
_ABSENT = object()
_SOURCE = """
def traits_of({given}):
    return ({traits})

def call({defaults}/, *more, stream=None, **named):
    if more or named{type_differs}:
        given = [each for each in ({given}) if each is not ABSENT]
        return dispatch(*given, *more, stream=stream, **named)
    try:
        {read_addresses}
        exact = ({exact})
        found = last[0]
        if not (found and found.matches({arrays}) and found.exact == exact):
            target = targets[{traits}]
            key = {shapes}exact
            found = target.prepared.get(key)
            if found is None:
                found = target.prepare(key, ({given}))
            else:
                if found.matches is ABSENT:
                    found.matches = make_matcher(({arrays}))
                last[0] = found.matches and found
    except (KeyError, RuntimeError, ArgumentError):
        return check_and_call(({given}), stream)  # which says what is wrong, if anything is
    target = found.target
    if stream is not None and {allocates}:
        with target.using(stream):
            return call({given})
    {allocations}
    frame = found.frame
    handle = target.current_stream() if stream is None else handle_of(stream)
    try:
        with frame.lock:
            target.pack(frame.memory, 0, {slot_values})
            found.launcher.enqueue(handle)
    except (struct_error, OverflowError):
        return check_and_call(({given}), stream)  # which names the scalar that does not fit
    return {results}
"""


class PassedArgument(NamedTuple):
    type: type
    library: Library | None  # None unless it is an array
    affects_plan: bool


class _CallTarget:
    """The variant and the GPU that arrays of some dtypes on some device lead to."""

    def __init__(
        self, binding: Binding, library: Library, allocators: Sequence[Callable[..., Any]]
    ) -> None:
        assert binding.device is not None
        self.binding = binding
        self.allocators = allocators
        self.pack = binding.slots.pack
        self.current_stream = library.current_stream_getter(binding.device)
        self.using = partial(library.using, device=binding.device)
        self.prepared: dict[object, _PreparedCall] = {}

    def prepare(self, key: tuple[Any, ...], given: Sequence[Any]) -> _PreparedCall:
        """`key` has each array's shape, and then the alignments and scalars of `exact`."""
        binding = self.binding
        work = binding.plan(binding.read_values(key, key[-1], given), key)
        if len(self.prepared) >= MOST_SHAPES_KEPT:
            self.prepared.clear()
        prepared = self.prepared[key] = _PreparedCall(self, key[-1], work)
        return prepared


class _PreparedCall:
    """All that the calls with one set of shapes, alignments and planned scalars need."""

    __slots__ = ("exact", "frame", "launcher", "matches", "output_shapes", "target")

    def __init__(self, target: _CallTarget, exact: object, work: Work) -> None:
        self.target = target
        self.exact = exact
        self.launcher = Launcher(work, target.binding.slots)
        self.frame = self.launcher.frame
        self.output_shapes = tuple(map(work.shapes.__getitem__, target.binding.allocated))
        self.matches = _ABSENT  # made at the second call, since many shapes come only once


class Shortcut:
    """Serves the calls whose arguments have the same Python types and keywords."""

    def __init__(
        self,
        passed: Sequence[PassedArgument],
        allocated: int,
        results: Sequence[int],
        dispatch: Callable[..., Any],
        check_and_call: Callable[[tuple[Any, ...], Any], Any],
    ) -> None:
        """`results` are positions among the arguments that are passed and then allocated."""
        libraries = [each.library for each in passed if each.library]
        self._library = libraries[0]
        self._targets: dict[object, _CallTarget] = {}
        is_one_library = len(set(libraries)) == 1
        scope: dict[str, Any] = {
            **{f"type_a{position}": each.type for position, each in enumerate(passed)},
            "ABSENT": _ABSENT,
            "ArgumentError": ArgumentError,
            "struct_error": struct.error,
            "handle_of": handle_of,
            "make_matcher": self._library.matcher if is_one_library else lambda arrays: None,
            "last": [None],
            "targets": self._targets,
            "dispatch": dispatch,
            "check_and_call": check_and_call,
        }
        source = _SOURCE.format_map(_source_parts(passed, allocated, results, self._library))
        exec(compile(source, "<kbuild call>", "exec"), scope)
        self._traits_of = scope["traits_of"]
        self.call = scope["call"]

    def learn(
        self, given: Sequence[Any], binding: Binding, allocators: Sequence[Callable[..., Any]]
    ) -> None:
        """Take note of a call that passed every check. Those like it need only their shapes'."""
        target = _CallTarget(binding, self._library, allocators)
        self._targets.setdefault(self._traits_of(*given), target)


def _source_parts(
    passed: Sequence[PassedArgument], allocated: int, results: Sequence[int], allocator: Library
) -> Mapping[str, object]:
    """Return the pieces of `_SOURCE`. The arguments are a0, a1 and so on, and then the outputs."""
    named = {f"a{position}": each for position, each in enumerate(passed)}
    arrays = {name: each.library for name, each in named.items() if each.library}
    made = [f"a{len(passed) + index}" for index in range(allocated)]
    slot_values = [
        f"address_{name}" if name in arrays else name
        for name, each in named.items()
        if each.type is not type(None)
    ]
    slot_values += [allocator.address_source.format(name) for name in made]
    # Beside the shapes and the traits, a plan rests on these: the alignments, then some scalars.
    exact = [f"address_{name} & {ALIGNMENT - 1}" for name in arrays]
    exact += [name for name, each in named.items() if each.affects_plan]

    def listed(items: Any) -> str:
        return "".join(f"{item}, " for item in items)

    return {
        "given": listed(named),
        "defaults": listed(f"{name}=ABSENT" for name in named),
        "type_differs": "".join(f" or type({name}) is not type_{name}" for name in named),
        "read_addresses": "; ".join(
            f"address_{name} = {library.address_source.format(name)}"
            for name, library in arrays.items()
        ),
        "arrays": listed(arrays),
        "shapes": listed(f"{name}.shape" for name in arrays),
        "traits": listed(library.traits_source.format(name) for name, library in arrays.items()),
        "exact": listed(exact),
        "allocates": bool(made),
        "allocations": "; ".join(
            f"{name} = target.allocators[{i}](*found.output_shapes[{i}])"
            for i, name in enumerate(made)
        ),
        "slot_values": listed(slot_values),
        "results": ", ".join(f"a{position}" for position in results) or None,
    }
