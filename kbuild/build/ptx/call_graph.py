"""What a kernel can reach in its PTX module."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.build.ptx.syntax import Function, Instruction, Module, Name, names_in


def used_names(function: Function) -> set[str]:
    instructions = (s for s in function.body or () if isinstance(s, Instruction))
    return {
        name for s in instructions for operand in s.operands or () for name in names_in(operand)
    }


def reachable(module: Module, roots: Iterable[str]) -> list[str]:
    """The functions and module variables that `roots` lead to, and the roots themselves."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        name = pending.pop()
        if name in module.functions:
            names = used_names(module.functions[name])
        else:
            names = {item.text for item in module.variables[name].initial if isinstance(item, Name)}
        fresh = sorted(
            n for n in names if n not in found and (n in module.functions or n in module.variables)
        )
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)
