"""Find kernels in PTX text without parsing the module, which every compile would pay for."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class KernelText:
    """The places of a kernel's parts in `ptx`."""

    ptx: str
    directives: slice  # such as .maxntid, between the parameter list and the opening brace

    @property
    def body(self) -> slice:
        """The text between the kernel's braces."""
        start, depth = self.directives.stop + 1, 1
        for token in re.compile(r"//[^\n]*|[{}]").finditer(self.ptx, start):
            if token[0] == "{":
                depth += 1
            elif token[0] == "}":
                depth -= 1
                if depth == 0:
                    return slice(start, token.start())
        return slice(start, len(self.ptx))


def kernel_symbols(ptx: str) -> list[str]:
    """Return the symbol of every kernel that `ptx` declares or defines."""
    return list(dict.fromkeys(re.findall(r"^(?:\.\w+ )?\.entry ([\w$]+)", ptx, re.MULTILINE)))


def _head(symbol: str) -> str:
    return rf"\.entry {re.escape(symbol)}\s*\((?P<parameters>[^)]*)\)"


def parameter_lists(ptx: str, symbol: str) -> list[slice]:
    """Return the place of the kernel's parameters in its definition and in any prototype."""
    return [slice(*head.span("parameters")) for head in re.finditer(_head(symbol), ptx)]


def find_kernel(ptx: str, symbol: str) -> KernelText | None:
    """Return the definition of the kernel `symbol`, or None if `ptx` does not define it."""
    head = re.search(_head(symbol) + r"(?P<directives>[^{;]*)\{", ptx)
    return KernelText(ptx, slice(*head.span("directives"))) if head else None
