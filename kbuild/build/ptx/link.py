"""Join modules of relocatable PTX into one, which ptxas assembles and the CPU device runs whole."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

_STATIC_PREFIX = re.compile(r"__nv_static_(\d+)__")
# PTX runs to megabytes, and `re` searches fastest for a pattern that starts with a literal.
_START = re.compile(r"\n(?=\.(?:extern|visible|weak|common|entry|func|global|const|shared)\b)")
_TRAILER = re.compile(r"\n[ \t]*\.(?:file|section)\b")
_NAME = re.compile(r"\.func\s*(?:\([^)]*\)\s*)?([\w$]+)|\.entry\s+([\w$]+)|([\w$]+)\s*[\[=;]")
_SYMBOL = re.compile(r"(?<![\w$.%])[A-Za-z_$][\w$]*")
# ptxas or the driver provides these.
_BUILT_IN = re.compile(r"vprintf|malloc|free|__\w+|cuda[A-Z]\w+|cnp\w+")


class DuplicateSymbol(Exception):
    pass


class _Item(NamedTuple):
    """A function or a variable, or the prototype of one."""

    name: str
    text: str

    @property
    def linkage(self) -> str:
        word = self.text.split(maxsplit=1)[0]
        return word if word in (".extern", ".visible", ".weak", ".common") else ""

    @property
    def is_function(self) -> bool:
        return bool(re.match(r"(\.\w+\s+)?\.(func|entry)\b", self.text))

    @property
    def is_kernel(self) -> bool:
        return bool(re.match(r"(\.\w+\s+)?\.entry\b", self.text))

    @property
    def is_definition(self) -> bool:
        return self.linkage != ".extern" and (not self.is_function or "{" in self.text)


class _Module(NamedTuple):
    header: str
    items: list[_Item]
    trailer: str  # the names of its files, and its debug sections


def with_plain_names(ptx: str) -> str:
    """Remove the prefix that relocatable code gives to the names of what is `static`."""
    prefixes = {m[0] + ptx[m.end() : m.end() + int(m[1])] for m in _STATIC_PREFIX.finditer(ptx)}
    for prefix in prefixes:
        ptx = ptx.replace(prefix, "")
    return ptx


def _read(ptx: str) -> _Module:
    trailer = _TRAILER.search(ptx)
    end = trailer.start() + 1 if trailer else len(ptx)
    header, *texts = _START.split(ptx[:end])
    names = [_NAME.search(text) for text in texts]
    items = [
        _Item(name[name.lastindex or 0], text)
        for name, text in zip(names, texts, strict=True)
        if name
    ]
    return _Module(header, items, ptx[end:])


def _set_apart(ptx: str, number: int, clashing: Collection[str], files_before: int) -> _Module:
    """Give a module's `clashing` names, strings and files numbers that no earlier module has."""
    if clashing:
        ptx = _SYMBOL.sub(lambda m: f"{m[0]}${number}" if m[0] in clashing else m[0], ptx)
    ptx = ptx.replace("$L__info_string", f"$L__info{number}_string")
    for word in (r"\.file", r"\.loc", "inlined_at"):
        ptx = re.sub(rf"({word}\s+)(\d+)", lambda m: f"{m[1]}{int(m[2]) + files_before}", ptx)
    return _read(ptx)


def _reached(items: Sequence[_Item], roots: Collection[str]) -> set[str]:
    texts: dict[str, str] = {}
    for item in items:
        texts[item.name] = texts.get(item.name, "") + re.sub(r"//.*", "", item.text)
    reached: set[str] = set()
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name in texts and name not in reached:
            reached.add(name)
            distinct_words = " ".join(set(texts[name].split()))
            pending += _SYMBOL.findall(distinct_words)
    return reached


def link(modules: Sequence[str], roots: Collection[str]) -> str:
    """Return one module that has `roots` and all that they use. The first keeps its names."""
    read: list[_Module] = []
    everywhere = [_read(ptx).items for ptx in modules]
    taken = {item.name for items in everywhere for item in items if item.linkage}
    files = 0
    for number, ptx in enumerate(modules):
        private = {item.name for item in everywhere[number] if not item.linkage}
        read.append(_set_apart(ptx, number, private & taken if number else (), files))
        taken.update(item.name for item in everywhere[number])
        files += max(map(int, re.findall(r"\.file\s+(\d+)", ptx)), default=0)
    items = list(_resolved([item for module in read for item in module.items]))
    # Debug sections name every function of their module.
    kept = _reached(items, [*roots, *_SYMBOL.findall(read[0].trailer)])
    # Prototypes come first, and functions last, so that each name is declared before its use.
    items.sort(key=lambda item: (item.is_function and item.is_definition, not item.is_function))
    texts = [item.text.rstrip() + "\n" for item in items if item.name in kept]
    return "".join([read[0].header, "\n", *texts, *(module.trailer for module in read)])


def _resolved(items: Sequence[_Item]) -> Iterator[_Item]:
    """Yield one definition of each name, and one prototype of each function."""
    definitions: dict[str, _Item] = {}
    for item in (item for item in items if item.is_definition):
        earlier = definitions.setdefault(item.name, item)
        if earlier is not item and earlier.linkage == item.linkage == ".visible":
            raise DuplicateSymbol(item.name)
        if item.linkage == ".visible":
            definitions[item.name] = item
    yield from definitions.values()
    for name, item in {item.name: item for item in items if not item.is_definition}.items():
        if name not in definitions:
            yield item
        elif item.is_function:
            prototype = item.text.removeprefix(item.linkage)
            yield _Item(name, f"{definitions[name].linkage} {prototype.lstrip()}".lstrip())


def undefined_symbols(ptx: str) -> list[str]:
    """Return what a module uses and another must define. Dynamic shared memory is not that."""
    external = (item for item in _read(ptx).items if item.linkage == ".extern")
    return [
        item.name
        for item in external
        if not _BUILT_IN.fullmatch(item.name) and item.text.split()[1] != ".shared"
    ]
