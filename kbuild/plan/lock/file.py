"""Read a lock file strictly, and write one so that it reads well in a diff."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, fields
from pathlib import Path

from kbuild.base.errors import KbuildError, Location, RecipeError, refuse_newer
from kbuild.base.files import MOST_FILE_BYTES, read_text, replace_file
from kbuild.base.record import record
from kbuild.hardware.target import Arch, Target
from kbuild.recipe.cases import describe, read_choice
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Value

LOCK_FILE = "kbuild.lock"
VERSION = 1
_HEADER = "# Written by `kbuild tune`. Commit it, and do not edit it."
_LIMITS = [each.name for each in fields(Target) if each.type == "int"]
_TABLES = ("variants", "case", "params", "schedule")
_TEXTS = ("compiler", "source", "launches", "cubin")
_KEYS = ("recipe", "file", "card", *_TABLES, "unlisted", "median_us", "arch", *_TEXTS)


@record
class LockEntry:
    """The fastest verified choices for one recipe, card, variant and shape."""

    recipe: str
    file: str  # the recipe's path from the lock's folder, or empty for a shipped recipe
    card: Target
    variants: Mapping[str, Value]
    case: Mapping[str, Value]  # the dimensions and scalars that it was timed with
    params: Mapping[str, Value]
    schedule: Mapping[str, Value]  # the values of the schedule's knobs
    unlisted: tuple[str, ...]  # params whose value came from --set, and is not in the recipe
    median_us: float
    arch: Arch
    compiler: str
    source: str  # a digest of the user's source and flags
    launches: str  # a digest of the plan that was timed
    cubin: str  # a digest of the cubin that was timed
    where: Location | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        words = (self.recipe, describe(self.variants), describe(self.case), "on", self.card.name)
        return " ".join(filter(None, words))

    def sort_key(self) -> tuple[object, ...]:
        shape = sorted(self.case.items())
        return self.recipe, self.file, self.card.name, describe(self.variants), shape


def read_lock(path: Path) -> list[LockEntry]:
    if not os.path.lexists(path):
        return []
    try:
        document = Node.load(path, MOST_FILE_BYTES)
    except RecipeError as error:
        if error.where and re.search(r"^<{7} ", read_text(path), re.MULTILINE):
            hint = "take either side (`git checkout --ours`), and run `kbuild tune`"
            raise RecipeError("the lock has a merge conflict", error.where, hint) from None
        raise _with_restore_hint(error) from None
    version = dict(document.items()).get("version")
    if version:
        refuse_newer("this lock", version.value, VERSION, version.where)
    try:
        top = document.table(("version", "cards", "tuned"))
        if _need(top, "version").expect(int) < 1:
            raise top.children["version"].error("a lock's formats start at 1")
        cards = {name: _read_card(name, node) for name, node in top.items("cards")}
        return [_read_entry(node.table(_KEYS), cards) for node in top.many("tuned")]
    except KbuildError as error:
        raise _with_restore_hint(error) from None


def _with_restore_hint(error: KbuildError) -> RecipeError:
    hint = "restore the lock from version control, or delete it and run `kbuild tune`"
    return RecipeError(error.message, error.where, hint)


def _need(table: Table, key: str) -> Node:
    if key not in table.children:
        raise RecipeError(f"the lock lacks `{key}` here", table.node.key_where)
    return table.children[key]


def _read_arch(table: Table) -> Arch:
    node = _need(table, "arch")
    return Arch.parse(node.text(), node.where)


def _read_card(name: str, node: Node) -> Target:
    table = node.table(("arch", *_LIMITS))
    for key in _LIMITS:
        if not 0 < _need(table, key).expect(int) < 2**40:
            raise table.children[key].error(f"no card has this `{key}`")
    return Target(name, _read_arch(table), **{key: table.children[key].value for key in _LIMITS})


def _read_entry(table: Table, cards: Mapping[str, Target]) -> LockEntry:
    def values(key: str) -> dict[str, Value]:
        return {name: read_choice(node.value, node.where) for name, node in table.items(key)}

    def text(key: str) -> str:
        return _need(table, key).text()

    for _, node in table.items("case"):
        if isinstance(node.value, str):
            raise node.wrong_type("a number")
    return LockEntry(
        recipe=text("recipe"),
        file=table.text("file"),
        card=cards[_need(table, "card").choice(cards)],
        variants=values("variants"),
        case=values("case"),
        params=values("params"),
        schedule=values("schedule"),
        unlisted=tuple(node.text() for node in table.many("unlisted")),
        median_us=_need(table, "median_us").expect(float),
        arch=_read_arch(table),
        where=table.children["recipe"].where,
        **{key: text(key) for key in _TEXTS},
    )


def _toml_key(key: str) -> str:
    return key if key.isidentifier() else _toml(key)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_toml_key(key)} = {_toml(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    plain = value.name if isinstance(value, Target) else value
    return json.dumps(plain, ensure_ascii=False, default=str).replace("\x7f", r"\u007f")


def lock_text(entries: Iterable[LockEntry]) -> str:
    ordered = sorted(entries, key=LockEntry.sort_key)
    lines = [_HEADER, f"version = {VERSION}"]
    for name, card in sorted({entry.card.name: entry.card for entry in ordered}.items()):
        lines += ["", f"[cards.{_toml(name)}]"]
        lines += [f"{key} = {_toml(getattr(card, key))}" for key in ("arch", *_LIMITS)]
    for entry in ordered:
        present = [(key, getattr(entry, key)) for key in _KEYS]
        lines += ["", "[[tuned]]"]
        lines += [f"{key} = {_toml(value)}" for key, value in present if value not in ("", (), {})]
    return "\n".join(lines) + "\n"


def update_lock(path: Path, change: Callable[[list[LockEntry]], list[LockEntry]]) -> bool:
    """Apply `change` to the lock's entries, and return whether the file changed.

    The folder is locked meanwhile, so runs that tune at the same time keep each other's entries.
    """
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        before = read_lock(path)
        after = change(before)
        if lock_text(after) == lock_text(before):
            return False
        replace_file(path, lock_text(after).encode(errors="replace"))
        return True
    finally:
        os.close(folder)


def merge_locks(path: Path, others: Sequence[Path]) -> bool:
    """Take the new and renewed entries of the `others`, which began as copies of this lock."""
    theirs = [entry for other in others for entry in read_lock(other)]

    def slot(entry: LockEntry) -> object:
        sizes = sorted((name, size) for name, size in entry.case.items() if type(size) is int)
        return entry.recipe, entry.file, entry.card.name, describe(entry.variants), *sizes

    def merged(own: list[LockEntry]) -> list[LockEntry]:
        ours = {slot(entry): entry for entry in own}
        changed = {slot(entry): entry for entry in theirs if entry != ours.get(slot(entry))}
        return list((ours | changed).values())

    return update_lock(path, merged)


def remove_entries(path: Path, gone: Sequence[LockEntry]) -> None:
    update_lock(path, lambda old: [entry for entry in old if entry not in gone])
