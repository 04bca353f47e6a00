"""Read the C++ names in mangled symbols."""

from __future__ import annotations

import re


def plain_name(symbol: str) -> str:
    """Return the qualified name in a mangled symbol, without template arguments or parameters.

    A symbol that spells out no name, such as that of an operator, is returned as it is.
    """
    # After the N of a nested name come a member function's qualifiers, such as K for const.
    start = re.match(r"_Z(?P<nested>Nr?V?K?[RO]?)?(?P<std>St)?", symbol)
    if not start:
        return symbol
    parts = ["std"] if start["std"] else []
    position = start.end()
    while length := re.match(r"L?(\d+)", symbol[position:]):
        position += length.end() + int(length[1])
        parts.append(symbol[position - int(length[1]) : position])
        if not start["nested"]:
            break
    written = (part for part in parts if not part.startswith(("_GLOBAL__N", "_INTERNAL_")))
    return "::".join(written) or symbol


def variable_name(symbol: str) -> str:
    """Return the unqualified name in a variable's mangled symbol."""
    if symbol.startswith("_ZZ"):  # It is local to a function: _ZZ<function>E<length><name>[_<n>]
        for match in re.finditer(r"(?=E(\d+)(\w+)$)", symbol):
            length, rest = int(match[1]), match[2]
            if len(rest) >= length and re.fullmatch(r"(_\d+)?", rest[length:]):
                return rest[:length]
    return plain_name(symbol).rpartition("::")[2]
