"""Refuse a kernel that uses a texture or a surface. A recipe cannot describe either."""

from __future__ import annotations

import re
from functools import lru_cache

from kbuild.base.errors import Location, RecipeError
from kbuild.plan.artifact import Artifact, CompiledKernel

_OPCODES = {
    **dict.fromkeys(("tex", "tld4", "txq"), "texture"),
    **dict.fromkeys(("suld", "sust", "sured", "suq"), "surface"),
}
_HANDLE = re.compile(r"\b(?:cuda(?:Texture|Surface)Object_t|CU(?:tex|surf)Object)\b")
_HINT = "pass the data as a buffer, and access it through a pointer; `__ldg` also reads via a cache"


@lru_cache(maxsize=1)  # It is asked again for each of an artifact's launches.
def _may_have_textures(ptx: bytes) -> bool:
    return any(f"{opcode}.".encode() in ptx for opcode in _OPCODES)


def refuse_textures(artifact: Artifact, kernel: CompiledKernel, where: Location) -> None:
    """Go by the instructions, since to the compiler a handle is only a 64-bit integer."""
    if not _may_have_textures(artifact.ptx_bytes):
        return
    # A cached build of any other kernel does without the parser.
    from kbuild.build.ptx.call_graph import reachable
    from kbuild.build.ptx.parser import PtxError, parse_ptx

    try:
        module = parse_ptx(artifact.ptx)
    except PtxError:
        return
    names = reachable(module, [kernel.symbol])
    for function in (module.functions[name] for name in names if name in module.functions):
        for instruction in function.instructions():
            if kind := _OPCODES.get(instruction.name):
                handles = [str(each) for each in kernel.parameters if _HANDLE.search(each.declared)]
                message = f"`{kernel.name}` uses a {kind}, and kbuild cannot make one"
                if handles:
                    message += f": it takes {', '.join(handles)}"
                raise RecipeError(message, where, _HINT)
