"""Spell values as inline TOML, for the files that kbuild writes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping


def inline_toml(value: object, convert: Callable[[object], object] = lambda each: each) -> str:
    """`convert` is applied to `value` and to each value within it, before that is spelled."""
    value = convert(value)
    if isinstance(value, Mapping):
        pairs = [f"{_key(key)} = {inline_toml(each, convert)}" for key, each in value.items()]
        return f"{{ {', '.join(pairs)} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(inline_toml(each, convert) for each in value)}]"
    # JSON spells a scalar as TOML does, except that it leaves the character DEL unescaped.
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", r"\u007f")


def _key(key: str) -> str:
    return key if key.isidentifier() and key.isascii() else inline_toml(key)
