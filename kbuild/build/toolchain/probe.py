"""Have the compiler resolve kernels' names and describe their parameters, and read its answers."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence

from kbuild.base.errors import CannotRun
from kbuild.plan.artifact import CompiledKernel, MemberLayout, Parameter

_ANSWER = re.compile(
    r"^(?:\.visible )?\.global [^=;\n]*\bkbuild_(kernel|signature|fact|address)_(\d+)\b"
    r"[^=;]*= *([^;]*);\n",
    re.MULTILINE,
)
_ELEMENTS = {"b": "bf16", "c": "char", "?": "bool", "v": "void", "p": "pointer", "s": "struct"}


Question = tuple[str, str]  # an owner and a member, as `Config.layout_queries` has them


def probe_text(kernels: Sequence[str], questions: Sequence[Question]) -> str:
    """C++ to follow the source: a line for each kernel, and then one for each question."""
    lines = [_ask_kernel(index, kernel) for index, kernel in enumerate(kernels)]
    lines += [_ask_fact(index, *question) for index, question in enumerate(questions)]
    return "".join(f"{line}\n" for line in lines)


def _ask_kernel(index: int, kernel: str) -> str:
    before, address = "", f"&{kernel}"
    if kernel.endswith(")"):  # an overload, whose types may be those of its namespaces
        name, _, parameters = kernel[:-1].rpartition("(")
        scopes = name.partition("<")[0].removeprefix("::").split("::")[:-1]
        usings = (f"using namespace ::{'::'.join(scopes[: n + 1])}; " for n in range(len(scopes)))
        before = (
            f"namespace kbuild_{index} {{ {''.join(usings)}using KbF = void (*)({parameters}); }} "
        )
        address = f"static_cast<kbuild_{index}::KbF>(&{name})"
    return (
        f'{before}extern "C" {{ __device__ auto kbuild_kernel_{index} = {address}; __device__'
        f" kbuild_signature::KbSignature<decltype(kbuild_kernel_{index})>"
        f" kbuild_signature_{index}{{}}; }}"
    )


def _ask_fact(index: int, owner: str, member: str) -> str:
    kernel, _, position = owner.partition(":")
    whole = f"decltype(::{owner})"
    if kernel.isdigit():
        whole = f"kbuild_signature::KbNth<{position}, decltype(kbuild_kernel_{kernel})>::KbType"
    part = f"((KbOwner{index}*)0)->{member}"
    asked = f"decltype({part}), KBUILD_OFFSET(&{part})" if member else f"KbOwner{index}, 0"
    address = "" if member else f"__device__ auto kbuild_address_{index} = &::{owner};"
    fact = f"KBUILD_FACT(kbuild_fact_{index}, {asked})"
    return f'using KbOwner{index} = {whole}; extern "C" {{ {fact} {address} }}'


def entries(ptx: str) -> list[str]:
    """The symbols of the kernels in `ptx`."""
    return list(dict.fromkeys(re.findall(r"^(?:\.\w+ )?\.entry ([\w$]+)", ptx, re.MULTILINE)))


def _rows(answer: str) -> list[tuple[int, ...]]:
    data = bytes(int(number) for number in re.findall(r"\d+", answer))
    return list(struct.iter_unpack("<5i", data + bytes(-len(data) % 20)))[:-1]


def _parameter(row: tuple[int, ...]) -> Parameter:
    pointer, letter, element, size, align = row
    kind = _ELEMENTS.get(chr(letter), f"{chr(letter)}{8 * element}")
    return Parameter(bool(pointer), kind, size, align)


def take_answers(
    ptx: str, questions: Sequence[Question]
) -> tuple[str, list[tuple[str, tuple[Parameter, ...]]], list[MemberLayout]]:
    """`ptx` without the probe's variables; each kernel's symbol and parameters; and the facts."""
    answers = {(kind, int(index)): text.strip() for kind, index, text in _ANSWER.findall(ptx)}
    kernels = [
        (answers["kernel", index], tuple(map(_parameter, _rows(answers["signature", index]))))
        for index in range(sum(kind == "kernel" for kind, _ in answers))
    ]
    facts = []
    for index, question in enumerate(questions):
        if len(rows := _rows(answers.get(("fact", index), ""))) == 2:
            symbol = answers.get(("address", index), "").removeprefix("generic(").rstrip(")")
            facts.append(MemberLayout(*question, _parameter(rows[0]), rows[1][0], symbol))
    # A debug build describes the variables, so there they must stay.
    return ptx if ".debug_info" in ptx else _ANSWER.sub("", ptx), kernels, facts


def describe_kernel(
    name: str, symbol: str, parameters: tuple[Parameter, ...], ptx: str, report: str
) -> CompiledKernel:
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
    return CompiledKernel(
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
