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

MOST_STEPS = 1_000_000  # turns of loops; a call counts as _CALL of them
MOST_CHARACTERS = 16 << 20
_CALL, _MOST_BITS = 4, 4096
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")
_steps: ContextVar[list[int]] = ContextVar("steps")


def render(template: Template, context: dict[str, object]) -> str:
    token, pieces, size = _steps.set([0]), [], 0
    try:
        for piece in (stream := template.root_render_func(template.new_context(context))):
            pieces.append(piece)
            try:
                check_size(size := size + len(piece))
            except RecipeError as error:
                stream.throw(error)  # type: ignore[attr-defined]  # so that it has a line
        return "".join(pieces)
    except Exception:
        template.environment.handle_exception()
    finally:
        _steps.reset(token)


def _spend(steps: int) -> None:
    spent = _steps.get()
    spent[0] += steps
    if spent[0] > MOST_STEPS:
        message = f"the template takes over {MOST_STEPS:,} steps"
        raise RecipeError(message, hint="write the loop in C++, under `#pragma unroll`")


def check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise RecipeError(f"the template makes over {MOST_CHARACTERS >> 20} MiB of text")


def _sized(value: Any) -> Any:
    check_size(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _check_widths(pattern: object) -> None:
    """Of a format, before it takes that much memory."""
    for digits in re.findall(r"%[-+ #.]*([0-9]{1,30})", str(pattern)):
        check_size(int(digits))


def _padded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check_size(max((n for n in (*args, *kwargs.values()) if type(n) is int), default=0))
        return function(*args, **kwargs)

    return checked


def _format(pattern: object, *args: object, **kwargs: object) -> str:
    _check_widths(pattern)
    return do_format(str(pattern), *args, **kwargs)


def _loop(items: Iterable[Any]) -> list[Any]:
    listed = list(itertools.islice(items, MOST_STEPS + 1))
    _spend(len(listed))
    return listed


def _call(name: str, argument: nodes.Expr) -> nodes.Expr:
    function = nodes.EnvironmentAttribute(name)
    return nodes.Call(function, [argument], [], None, None).set_lineno(argument.lineno)  # type: ignore[return-value]


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "+", "%"))
    counted_loop, checked_text = staticmethod(_loop), staticmethod(_sized)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters |= {n: _padded(f) for n, f in self.filters.items() if n in _PADDING}
        self.filters["format"] = _format

    def _parse(self, source: str, name: str | None, filename: str | None) -> nodes.Template:
        tree = super()._parse(source, name, filename)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _call("counted_loop", loop.iter)  # type: ignore[arg-type]
        for joined in list(tree.find_all(nodes.Concat)):
            joined.nodes = [_call("checked_text", part) for part in joined.nodes]
        tree.set_environment(self)
        return tree

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(_CALL)
        if isinstance(function, BuiltinMethodType) and function.__name__ in _PADDING:
            function = _padded(function)
        return _sized(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
            if bits > _MOST_BITS and abs(left) > 1:
                raise RecipeError(f"a number in the template has over {_MOST_BITS} bits")
        if operator == "%" and isinstance(left, str):
            _check_widths(left)
        for items, count in ((left, right), (right, left)) if operator == "*" else ():
            if isinstance(items, Sized) and isinstance(count, int):
                check_size(len(items) * count)
        return _sized(super().call_binop(context, operator, left, right))
