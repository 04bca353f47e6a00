"""The quick path for calls on torch or CuPy arrays, once one such call has been checked in full.

Each form of call gets a function that is written out as source, since a loop over the arguments
would double its time. The text holds only numbered variables, and nothing of a user's.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .arrays import Library, Shape, handle_of
from .binding import Binding
from .errors import ArgumentError
from .launcher import Launcher
from .work import ALIGNMENT

if TYPE_CHECKING:
    from .torch_autograd import Recorder

# A call takes its arguments' values, the keywords of the last of those, and a stream or None.
Call = Callable[[tuple[Any, ...], tuple[str, ...], Any], Any]

MOST_SHAPES_KEPT = 2048
_NOT_MADE = object()
_NO_MEMORY = -ALIGNMENT  # in place of the low byte of an address that cannot be a GPU's
_SOURCE = """
def traits_of({given}):
    return ({traits})

def call(given, keywords, stream):
    try:
        {given} = given
    except ValueError:
        return dispatch(given, keywords, stream)
    if {keywords_differ}{form_differs}:
        return dispatch(given, keywords, stream)
    if {is_watched}:
        return check_and_call(given, keywords, stream)
    try:
        {read_addresses}
        if {all_aligned}:
            exact = ({aligned_exact})
        else:
            exact = ({exact})
        found = last[0]
        if not (found and found.matches({arrays}) and found.exact == exact):
            target = targets[{traits}]
            key = ({shapes}), {strides}, exact
            found = target.prepared.get(key)
            if found is None:
                found = target.prepare(key, given)
            else:
                if found.matches is NOT_MADE:
                    found.matches = make_matcher(({arrays}))
                last[0] = found.matches and found
    except (KeyError, RuntimeError, ArgumentError):
        return check_and_call(given, keywords, stream)  # which says what is wrong, if anything is
    target = found.target
    if target.recorder and is_grad_enabled():
        return target.recorder.record(partial(call, given, keywords, stream), given)
    if stream is not None and {allocates}:
        with target.using(stream):
            return call(given, keywords, None)
    {allocations}
    frame = found.frame
    handle = target.current_stream() if stream is None else handle_of(stream)
    lock = frame.lock
    try:
        lock.acquire()  # which takes half as long as `with`
        try:
            target.pack(frame.memory, 0, {slot_values})
            launcher = found.launcher
            if frame.repeater is not launcher or frame.stream != handle or frame.launch_again():
                launcher.enqueue(handle)
        finally:
            lock.release()
    except (struct_error, OverflowError):
        return check_and_call(given, keywords, stream)  # which names the scalar that does not fit
    {note_writes}
    return {results}
"""


def form_of(given: Iterable[Any], keywords: Sequence[str]) -> tuple[object, ...]:
    """Return what the calls of one shortcut share.

    False counts apart from True, since it leaves out an optional output that True asks for.
    """
    return (*[False if value is False else type(value) for value in given], *keywords)


class PassedArgument(NamedTuple):
    name: str
    value: Any  # in any one call of this form
    library: Library | None  # None unless it is an array
    affects_plan: bool


class _CallTarget:
    """The variant and the GPU that arrays of some dtypes on some device lead to."""

    def __init__(
        self,
        binding: Binding,
        library: Library,
        allocators: Sequence[Callable[..., Any]],
        recorder: Recorder | None,
    ) -> None:
        assert binding.device is not None
        self.binding = binding
        self.allocators = list(map(library.quick_allocator, allocators))
        self.recorder = recorder  # None unless an array requires a gradient
        self.left_out = list(binding.left_out.values())
        self.pack = binding.slots.pack
        self.current_stream = library.current_stream_getter(binding.device)
        self.using = partial(library.using, device=binding.device)
        self.prepared: dict[object, _PreparedCall] = {}

    def prepare(self, key: tuple[Any, Any, Any], given: Sequence[Any]) -> _PreparedCall:
        shapes, strides, exact = key  # `exact` has each address's low byte, and then some scalars
        if _NO_MEMORY in exact:
            for shape, low_byte in zip(shapes, exact, strict=False):
                if low_byte == _NO_MEMORY and 0 not in shape:
                    raise ArgumentError("an array may have no memory")
        binding = self.binding
        declared_shapes, leading = binding.declared_shapes(shapes)
        values = binding.read_values(declared_shapes, exact, given)
        if strides:
            binding.add_strides(values, shapes, strides)
        work = binding.plan(values, declared_shapes)
        if len(self.prepared) >= MOST_SHAPES_KEPT:
            self.prepared.clear()
        launcher = Launcher(work, binding.slots)
        output_shapes = binding.shapes_to_allocate(work, leading)
        prepared = self.prepared[key] = _PreparedCall(self, exact, launcher, output_shapes)
        return prepared


class _PreparedCall:
    """All that the calls with one set of shapes, strides, alignments and planned scalars need."""

    __slots__ = ("exact", "frame", "launcher", "matches", "output_shapes", "target")

    def __init__(
        self, target: _CallTarget, exact: object, launcher: Launcher, output_shapes: Sequence[Shape]
    ) -> None:
        self.target = target
        self.exact = exact
        self.launcher = launcher
        self.frame = launcher.frame
        self.output_shapes = output_shapes
        self.matches = _NOT_MADE  # made at the second call, since many shapes come only once


class Shortcut:
    """Serves the calls whose arguments have the same Python types and keywords."""

    def __init__(
        self,
        passed: Sequence[PassedArgument],
        keywords: tuple[str, ...],
        binding: Binding,
        dispatch: Call,
        check_and_call: Call,
    ) -> None:
        """`binding` is that of any one call of this form."""
        libraries = list(dict.fromkeys(each.library for each in passed if each.library))
        self._library = libraries[0]
        self._targets: dict[object, _CallTarget] = {}
        scope: dict[str, Any] = {
            **{f"type_a{position}": type(each.value) for position, each in enumerate(passed)},
            **{name: used for each in libraries for name, used in each.source_names().items()},
            "NOT_MADE": _NOT_MADE,
            "ArgumentError": ArgumentError,
            "struct_error": struct.error,
            "partial": partial,
            "handle_of": handle_of,
            "make_matcher": self._library.matcher if len(libraries) == 1 else lambda arrays: None,
            "own_keywords": keywords,
            "last": [None],
            "targets": self._targets,
            "dispatch": dispatch,
            "check_and_call": check_and_call,
        }
        source = _SOURCE.format_map(_source_parts(passed, keywords, binding, libraries))
        exec(compile(source, "<kbuild call>", "exec"), scope)
        self._traits_of = scope["traits_of"]
        self.call: Call = scope["call"]

    def learn(
        self,
        given: Sequence[Any],
        binding: Binding,
        allocators: Sequence[Callable[..., Any]],
        recorder: Recorder | None,
    ) -> None:
        """Remember a call that passed every check. For calls like it, only shapes are checked."""
        target = _CallTarget(binding, self._library, allocators, recorder)
        self._targets.setdefault(self._traits_of(*given), target)


def _form_differs(variable: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        return f" or {variable} is not {value}"
    return f" or type({variable}) is not type_{variable}"


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


def _source_parts(
    passed: Sequence[PassedArgument],
    keywords: Sequence[str],
    binding: Binding,
    libraries: Sequence[Library],
) -> Mapping[str, object]:
    """Return the pieces of `_SOURCE`. The arguments are a0, a1 and so on, and then the outputs."""
    named = {f"a{position}": each for position, each in enumerate(passed)}
    arrays = {variable: each.library for variable, each in named.items() if each.library}
    made = {name: f"a{len(passed) + index}" for index, name in enumerate(binding.allocated)}
    # The source of what each argument's slot gets, and of what the call returns for each output.
    slots = {each.name: variable for variable, each in named.items()}
    slots |= {named[variable].name: f"address_{variable}" for variable in arrays}
    slots |= {name: libraries[0].address_source.format(made[name]) for name in made}
    slots |= {name: f"target.left_out[{index}]" for index, name in enumerate(binding.left_out)}
    results = {named[variable].name: variable for variable in arrays} | made

    # Beside the shapes, strides and traits, a plan rests on the alignments and on some scalars.
    has_memory = {v: f"address_{v} > {library.least_address}" for v, library in arrays.items()}
    low_bytes = [
        f"address_{v} & {ALIGNMENT - 1} if {has_memory[v]} else {_NO_MEMORY}" for v in arrays
    ]
    any_low_bit = f"({' | '.join(f'address_{v}' for v in arrays)}) & {ALIGNMENT - 1}"
    scalars = [variable for variable, each in named.items() if each.affects_plan]
    is_dense = [library.is_dense_source.format(v) for v, library in arrays.items()]
    strides = [library.strides_source.format(v) for v, library in arrays.items()]
    traits = [library.traits_source.format(variable) for variable, library in arrays.items()]
    for variable, library in arrays.items():
        is_complex = binding.signature.argument(named[variable].name).is_complex
        if is_complex and library.complex_traits_source:
            traits.append(library.complex_traits_source.format(variable))
    traits += filter(None, (library.context_source for library in libraries))
    watched = filter(None, (library.is_watched_source for library in libraries))
    writes = (arrays[results[name]].write_source.format(results[name]) for name in binding.written)
    return {
        "given": _listed(named),
        "keywords_differ": "keywords != own_keywords" if keywords else "keywords",
        "form_differs": "".join(_form_differs(v, each.value) for v, each in named.items()),
        "is_watched": " or ".join(watched) or False,
        "read_addresses": "; ".join(
            f"address_{variable} = {library.address_source.format(variable)}"
            for variable, library in arrays.items()
        ),
        "arrays": _listed(arrays),
        "shapes": _listed(f"{variable}.shape" for variable in arrays),
        "strides": f"None if {' and '.join(is_dense)} else ({_listed(strides)})",
        "traits": _listed(traits),
        "all_aligned": " and ".join([f"not {any_low_bit}", *has_memory.values()]),
        "aligned_exact": _listed(["0"] * len(arrays) + scalars),
        "exact": _listed(low_bytes + scalars),
        "allocates": bool(made),
        "allocations": "; ".join(
            f"{variable} = target.allocators[{i}](found.output_shapes[{i}])"
            for i, variable in enumerate(made.values())
        ),
        "slot_values": _listed(slots[name] for name in binding.slots.dtypes),
        "note_writes": "; ".join(filter(None, writes)),
        "results": ", ".join(results.get(name, "None") for name in binding.outputs) or None,
    }
