"""Have the compiler resolve kernels' names and describe their parameters, and read its answers."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence

from kbuild.errors import CannotRun
from kbuild.toolchain.artifact import Kernel, Parameter

_ANSWER = re.compile(
    r"^(?:\.visible )?\.global [^=;\n]*\bkbuild_(kernel|signature)_(\d+)\b[^=;]*= *([^;]*);\n",
    re.MULTILINE,
)
_ELEMENTS = {"b": "bf16", "c": "char", "?": "bool", "v": "void", "p": "pointer", "s": "struct"}


def probe_text(kernels: Sequence[str]) -> str:
    """C++ to follow the source. Line i + 1 asks about kernel i."""
    return "".join(
        f'extern "C" {{ __device__ auto kbuild_kernel_{index} = &{kernel}; __device__'
        f" kbuild_signature::KbSignature<decltype(kbuild_kernel_{index})>"
        f" kbuild_signature_{index}{{}}; }}\n"
        for index, kernel in enumerate(kernels)
    )


def entries(ptx: str) -> list[str]:
    """The symbols of the kernels in `ptx`."""
    return list(dict.fromkeys(re.findall(r"^(?:\.\w+ )?\.entry ([\w$]+)", ptx, re.MULTILINE)))


def take_answers(ptx: str) -> tuple[str, list[tuple[str, tuple[Parameter, ...]]]]:
    """`ptx` without the probe's variables, and each kernel's symbol and parameters."""
    answers = {(kind, int(index)): text for kind, index, text in _ANSWER.findall(ptx)}
    found = []
    for index in range(len(answers) // 2):
        data = bytes(int(number) for number in re.findall(r"\d+", answers["signature", index]))
        rows = struct.iter_unpack("<5i", data + bytes(-len(data) % 20))
        parameters = tuple(
            Parameter(
                bool(pointer),
                _ELEMENTS.get(chr(letter), f"{chr(letter)}{8 * element}"),
                size,
                align,
            )
            for pointer, letter, element, size, align in list(rows)[:-1]
        )
        found.append((answers["kernel", index].strip(), parameters))
    # A debug build describes the variables, so there they must stay.
    return ptx if ".debug_info" in ptx else _ANSWER.sub("", ptx), found


def describe_kernel(
    name: str, symbol: str, parameters: tuple[Parameter, ...], ptx: str, report: str
) -> Kernel:
    """A kernel, with its resources from the ptxas `report` and its bounds from the PTX."""
    section = re.search(
        rf"Compiling entry function '{re.escape(symbol)}'.*?(\d+) bytes stack frame,"
        r" (\d+) bytes spill stores"
        r".*?Used (\d+) registers([^\n]*)",
        report,
        re.DOTALL,
    )
    if section is None:
        raise CannotRun(f"ptxas did not report the resources of `{name}`:\n{report}")
    shared = re.search(r"(\d+) bytes smem", section[4])
    barriers = re.search(r"used (\d+) barriers", section[4])
    with_calls = re.search(r"(\d+) bytes cumulative stack", section[4])
    head = re.search(rf"\.entry {re.escape(symbol)}\b[^{{;]*\{{", ptx)

    def bound(directive: str) -> tuple[int, ...]:
        match = re.search(rf"\.{directive} ([\d, ]+)", head[0] if head else "")
        return tuple(map(int, match[1].split(","))) if match else ()

    cluster = bound("reqnctapercluster")
    return Kernel(
        name=name,
        symbol=symbol,
        parameters=parameters,
        registers=int(section[3]),
        spill_bytes=int(section[2]),
        stack_bytes=int(with_calls[1] if with_calls else section[1]),
        shared_bytes=int(shared[1]) if shared else 0,
        max_threads=math.prod(bound("maxntid")) if bound("maxntid") else 0,
        cluster=(*cluster, 1, 1)[:3] if cluster else (),
        barriers=int(barriers[1]) if barriers else 0,
    )
