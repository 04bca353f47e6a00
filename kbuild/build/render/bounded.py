"""Jinja's sandbox, with limits on how long a template runs and how much it writes."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sized
from contextvars import ContextVar
from types import BuiltinMethodType
from typing import Any

from jinja2 import Template, nodes
from jinja2.filters import do_format
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kbuild.base.errors import RecipeError

MOST_STEPS = 1_000_000  # a turn of a loop is one step
MOST_CHARACTERS = 16 << 20
_STEPS_PER_CALL = 4
_MOST_BITS = 4096
# These filters and string methods take a number, and make a result of about that size.
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")
_steps_taken: ContextVar[int] = ContextVar("steps_taken")


def render(template: Template, context: dict[str, object]) -> str:
    token = _steps_taken.set(0)
    pieces = []
    size = 0
    try:
        stream = template.root_render_func(template.new_context(context))
        for piece in stream:
            pieces.append(piece)
            size += len(piece)
            try:
                _check_size(size)
            except RecipeError as error:
                # Raising it inside the template gives it the template's line.
                stream.throw(error)  # type: ignore[attr-defined]
        return "".join(pieces)
    except Exception:
        template.environment.handle_exception()
    finally:
        _steps_taken.reset(token)


def _spend(steps: int) -> None:
    taken = _steps_taken.get() + steps
    _steps_taken.set(taken)
    if taken > MOST_STEPS:
        message = f"the template takes over {MOST_STEPS:,} steps"
        raise RecipeError(message, hint="write the loop in C++, under `#pragma unroll`")


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise RecipeError(f"the template makes over {MOST_CHARACTERS >> 20} MiB of text")


def _size_checked(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_widths(pattern: object) -> None:
    """Refuse a format such as "%999999999d" before it takes that much memory."""
    for digits in re.findall(r"%[-+ #.]*([0-9]{1,30})", str(pattern)):
        _check_size(int(digits))


def _with_checked_padding(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_size(max((n for n in (*args, *kwargs.values()) if type(n) is int), default=0))
        return function(*args, **kwargs)

    return checked


def _format(pattern: object, *args: object, **kwargs: object) -> str:
    _check_widths(pattern)
    return do_format(str(pattern), *args, **kwargs)


def _counted_loop(items: Iterable[Any]) -> list[Any]:
    listed = list(itertools.islice(items, MOST_STEPS + 1))
    _spend(len(listed))
    return listed


def _passed_through(name: str, argument: nodes.Expr) -> nodes.Expr:
    """Return the syntax tree of a call of the environment's function `name` on `argument`."""
    function = nodes.EnvironmentAttribute(name)
    return nodes.Call(function, [argument], [], None, None).set_lineno(argument.lineno)  # type: ignore[return-value]


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "+", "%"))
    counted_loop = staticmethod(_counted_loop)
    checked_text = staticmethod(_size_checked)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in self.filters.keys() & _PADDING:
            self.filters[name] = _with_checked_padding(self.filters[name])
        self.filters["format"] = _format

    def _parse(self, source: str, name: str | None, filename: str | None) -> nodes.Template:
        tree = super()._parse(source, name, filename)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _passed_through("counted_loop", loop.iter)  # type: ignore[arg-type]
        for joined in list(tree.find_all(nodes.Concat)):
            joined.nodes = [_passed_through("checked_text", part) for part in joined.nodes]
        tree.set_environment(self)
        return tree

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(_STEPS_PER_CALL)
        if isinstance(function, BuiltinMethodType) and function.__name__ in _PADDING:
            function = _with_checked_padding(function)
        return _size_checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
            if bits > _MOST_BITS and abs(left) > 1:
                raise RecipeError(f"a number in the template has over {_MOST_BITS} bits")
        if operator == "%" and isinstance(left, str):
            _check_widths(left)
        if operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(count, int):
                    _check_size(len(items) * count)
        return _size_checked(super().call_binop(context, operator, left, right))
