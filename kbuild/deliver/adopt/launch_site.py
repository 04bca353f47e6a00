"""Find the host code that launches a kernel, and what it passes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.host_expressions import Findings
from kbuild.deliver.adopt.host_library import dim3
from kbuild.deliver.adopt.host_statements import HostFrame, deduce, types_of
from kbuild.deliver.adopt.host_values import (
    FunctionName,
    HostValue,
    Pointer,
    Record,
    Type,
    is_constant,
)
from kbuild.deliver.adopt.repository import Repository
from kbuild.deliver.adopt.source_index import Call, SourceIndex, plain_type
from kbuild.deliver.adopt.syntax import Function, text_of
from kbuild.deliver.adopt.terms import TERMS, Symbol, expand, last_alias, symbols_in

_MOST_CALLERS = 2  # that are followed, above the function that launches
_MOST_LAUNCHES = 8
_MOST_PATHS = 6  # to each launch


@dataclass(frozen=True)
class LaunchSite:
    template_args: list[HostValue] = field(default_factory=list)
    shape: list[HostValue] = field(default_factory=list)  # grid, block and shared memory
    arguments: list[HostValue] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    text: str = ""  # what stands between `<<<` and `>>>`
    pack: tuple[CppVariable, ...] = ()  # the types of the arguments for a parameter pack

    def only_types(self) -> LaunchSite:
        """Return the site with a block if that is a constant, and with no other number."""
        block = dim3(self.shape[1:2] or [None])
        is_fixed = all(map(is_constant, block.members.values()))
        shape: list[HostValue] = [None, block, None] if is_fixed else []
        arguments = [n if is_constant(n) else _only_its_type(n) for n in self.arguments]
        findings = replace(self.findings, conditions=[])
        return replace(self, shape=shape, arguments=arguments, findings=findings)

    def with_free_arguments(self) -> LaunchSite:
        """Forget how the host computes a number from others that the kernel is not given.

        This changes the site's symbols, so that the grid and the shapes follow the free numbers.
        """
        records = [each.members for each in self.arguments if isinstance(each, Record)]
        values = [*self.arguments, *(value for each in records for value in each.values())]
        numbers = [each for each in values if isinstance(each, TERMS)]
        given = {expand(each) for each in numbers}
        hidden = [each for each in numbers if not given.issuperset(symbols_in(each))]

        def freed(value: HostValue) -> HostValue:
            if not isinstance(value, TERMS) or value not in hidden:
                return value
            symbol = last_alias(value) or Symbol("argument")
            symbol.definition = symbol.assumption = None
            return symbol

        for members in records:
            members.update({name: freed(value) for name, value in members.items()})
        return replace(self, arguments=[freed(each) for each in self.arguments])


@dataclass(frozen=True)
class _Path:
    """Calls that lead to a launch, which is the last of them."""

    calls: tuple[Call, ...]
    instantiation: tuple[Node, ...] = ()  # the template arguments of the first caller


def find_sites(
    repository: Repository, index: SourceIndex, kernel: Function, follows_callers: bool
) -> list[LaunchSite]:
    """Return each launch once for each path that leads to it, the best known first.

    Without `follows_callers`, the callers above the launching function give it only its types.
    """
    sites = []
    launches: list[tuple[Call, ...]] = [(each,) for each in repository.calls_of(kernel, index)]
    for calls in (launches or list(index.wrapped_launches(kernel)))[:_MOST_LAUNCHES]:
        for path in itertools.islice(_paths(repository, calls), _MOST_PATHS):
            with contextlib.suppress(RecursionError):  # The code is nested too deeply to follow.
                forgets_at = None if follows_callers else calls[0]
                sites.append(_follow(repository, path, kernel, forgets_at))
    frame = HostFrame(repository, index, Findings())
    for arguments in index.instantiations.get(kernel.name, ()):
        sites.append(LaunchSite([frame.evaluate(each) for each in arguments]))
    # A kernel that is launched through a table of pointers is at least named somewhere.
    for function in () if sites else itertools.chain(*index.functions.values()):
        for arguments in _mentions(kernel, function):
            frame.enter(function, [], [])
            sites.append(LaunchSite([frame.evaluate(each) for each in arguments]))
    if kernel.template_parameters and not sites:
        for spelled in repository.python_around(index).instantiations(kernel.name):
            nodes = map(syntax.template_argument, spelled)
            sites.append(LaunchSite([frame.evaluate(each) for each in nodes]))
    return sorted(sites, key=lambda site: (_count_unknown(site, kernel), not site.shape))


def _count_unknown(site: LaunchSite, kernel: Function) -> int:
    """Count the kernel's template arguments that a site does not give."""
    omitted = kernel.template_parameters[len(site.template_args) :]
    names = [each.name for each in omitted if not each.default]
    given = [*site.template_args, *(deduce(name, kernel, site.arguments) for name in names)]
    return sum(not each.choices if isinstance(each, Type) else each is None for each in given)


def _paths(repository: Repository, calls: tuple[Call, ...]) -> Iterator[_Path]:
    """Only a template's callers can differ in a way that matters, which is in their types."""
    caller, index = calls[0].caller, calls[0].index
    outer = repository.calls_of(caller, index) if len(calls) <= _MOST_CALLERS else []
    for call in outer if caller.template_parameters else outer[:1]:
        yield from _paths(repository, (call, *calls))
    instantiations = index.instantiations.get(caller.name, [])
    yield from (_Path(calls, tuple(each)) for each in instantiations)
    if not outer and not instantiations:
        yield _Path(calls)


def _follow(
    repository: Repository, path: _Path, kernel: Function, forgets_at: Call | None
) -> LaunchSite:
    """The function that makes the call `forgets_at` gets only its types from its callers."""
    findings, launch = Findings(), path.calls[-1]
    frame = HostFrame(repository, path.calls[0].index, findings)
    types = [frame.evaluate(each) for each in path.instantiation]
    arguments: list[HostValue] = []
    for call in path.calls:
        if call is forgets_at:
            findings = Findings()
            fixed = len(call.caller.parameters)  # Only its values give a pack's types.
            arguments = [*map(_only_its_type, arguments[:fixed]), *arguments[fixed:]]
        frame = HostFrame(repository, call.index, findings)
        frame.enter(call.caller, types, arguments)
        frame.run_until(call.caller.body, call.node)
        name, template_args = call.callee
        if call is launch and name != kernel.name:
            template_args = _instantiation(call, kernel)
        types = [frame.evaluate(each) for each in template_args]
        arguments = frame.evaluate_all(call.passed)
    if isinstance(named := frame.variables.get(text_of(launch.kernel)), FunctionName):
        types = named.template_args
    if launch.is_api_launch:
        arguments = arguments[3] if isinstance(arguments[3], list) else []
    shape = [frame.evaluate(each) for each in launch.shape[:3]]
    text = ", ".join(map(text_of, launch.shape[:3]))
    for_pack = arguments[len(kernel.parameters) :] if kernel.pack_name is not None else []
    pack = tuple(_deduced_type(each, frame) for each in for_pack)
    return LaunchSite(types, shape, arguments, findings, text, pack)


def _deduced_type(value: HostValue, frame: HostFrame) -> CppVariable:
    """What cannot be followed is taken to be a `float`, or a pointer to one."""
    if isinstance(value, Pointer):
        return types_of(value)[0]
    if isinstance(value, Record) and value.type and value.type.choices:
        return value.type.choices[0]
    if isinstance(value, Symbol) and value.type:
        return plain_type(value.type)
    if isinstance(value, bool):
        return plain_type("bool")
    return plain_type("int" if isinstance(value, TERMS) and not frame.is_float(value) else "float")


def _only_its_type(value: HostValue) -> HostValue:
    return replace(value, target=None) if isinstance(value, Pointer) else None


def _instantiation(call: Call, kernel: Function) -> list[Node]:
    """Return the template arguments with which a launch through a pointer names its kernel."""
    words = sorted(call.caller.words)
    helpers = (each for word in words for each in call.index.functions.get(word, ()))
    return next((each for f in (call.caller, *helpers) for each in _mentions(kernel, f)), [])


def _mentions(kernel: Function, function: Function) -> Iterator[list[Node]]:
    """Yield the template arguments of each `kernel<...>` in a function."""
    for node in syntax.walk(function.body) if kernel.name in function.words else ():
        if node.type == "template_function" and syntax.split_name(node)[0] == kernel.name:
            yield syntax.split_name(node)[1]
