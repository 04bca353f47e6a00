"""Find the functions and variables that a kernel can reach in its PTX module."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.build.ptx.syntax import Name, PtxModule, names_in


def reachable(module: PtxModule, roots: Iterable[str]) -> list[str]:
    """Return `roots`, and the functions and module-level variables that they lead to."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        new = sorted(
            name
            for name in _names_used_by(module, pending.pop())
            if name not in found and (name in module.functions or name in module.variables)
        )
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)


def _names_used_by(module: PtxModule, symbol: str) -> set[str]:
    if symbol not in module.functions:
        return {item.text for item in module.variables[symbol].initial if isinstance(item, Name)}
    return {
        name
        for instruction in module.functions[symbol].instructions()
        for operand in instruction.operands or ()
        for name in names_in(operand)
    }
