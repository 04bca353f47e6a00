"""Read a lock file strictly, and write one so that it reads well in a diff."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import lru_cache
from pathlib import Path

from kbuild.base.errors import KbuildError, RecipeError, refuse_newer
from kbuild.base.files import MOST_FILE_BYTES, read_text
from kbuild.base.inline_toml import inline_toml
from kbuild.hardware.target import Arch, Target
from kbuild.plan.lock.model import Digests, LockEntry, LockItem, LockRule, RuleChoice
from kbuild.recipe.cases import read_choice
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Value
from kbuild.recipe.values import expression

LOCK_FILE = "kbuild.lock"
VERSION = 2  # It added rules. A lock that has none is still written as version 1.
_HEADER = "# Written by `kbuild tune`. Commit it, and do not edit it."
_LIMITS = [each.name for each in fields(Target) if each.type == "int"]
_TABLES = ("variants", "case", "params", "schedule")
_TEXTS = ("compiler", "source", "launches", "cubin")
_KEYS = ("recipe", "file", "card", *_TABLES, "unlisted", "median_us", "arch", *_TEXTS)
_RULE_KEYS = ("recipe", "file", "card", "variants", "arch", "compiler")
_CHOICE_KEYS = ("params", "schedule", "unlisted", "when", "cost", "case", "digests")


def read_lock(path: Path) -> list[LockItem]:
    if not os.path.lexists(path):
        return []
    try:
        text = read_text(path, MOST_FILE_BYTES)
    except RecipeError as error:
        raise _with_restore_hint(error) from None
    return list(_parse_lock(path, text))


@lru_cache(maxsize=4)  # Each kernel that a program loads reads the lock again.
def _parse_lock(path: Path, text: str) -> tuple[LockItem, ...]:
    try:
        document = Node.parse(path, text)
    except RecipeError as error:
        if re.search(r"^<{7} ", text, re.MULTILINE):
            hint = "take either side (`git checkout --ours`), and run `kbuild tune`"
            raise RecipeError("the lock has a merge conflict", error.where, hint) from None
        raise _with_restore_hint(error) from None
    version = dict(document.items()).get("version")
    if version:
        refuse_newer("this lock", version.value, VERSION, version.where)
    try:
        top = document.table(("version", "cards", "tuned", "rule"))
        if _need(top, "version").expect(int) < 1:
            raise top.children["version"].error("a lock's formats start at 1")
        cards = {name: _read_card(name, node) for name, node in top.items("cards")}
        entries = [_read_entry(node.table(_KEYS), cards) for node in top.many("tuned")]
        return *entries, *(_read_rule(node, cards) for node in top.many("rule"))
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


def _values(node: Node | None) -> dict[str, Value]:
    items = node.items() if node else ()
    return {name: read_choice(each.value, each.where) for name, each in items}


def _read_case(table: Table) -> dict[str, Value]:
    for _, node in table.items("case"):
        if isinstance(node.value, str):
            raise node.wrong_type("a number")
    return _values(table.get("case"))


def _read_entry(table: Table, cards: Mapping[str, Target]) -> LockEntry:
    def text(key: str) -> str:
        return _need(table, key).text()

    return LockEntry(
        recipe=text("recipe"),
        file=table.text("file"),
        card=cards[_need(table, "card").choice(cards)],
        variants=_values(table.get("variants")),
        case=_read_case(table),
        params=_values(table.get("params")),
        schedule=_values(table.get("schedule")),
        unlisted=tuple(node.text() for node in table.many("unlisted")),
        median_us=_need(table, "median_us").expect(float),
        arch=_read_arch(table),
        where=table.children["recipe"].where,
        in_rule=None,
        **{key: text(key) for key in _TEXTS},
    )


def _read_rule(node: Node, cards: Mapping[str, Target]) -> LockRule:
    table = node.table((*_RULE_KEYS, "choice"))
    variants = tuple(map(_values, table.many("variants"))) or ({},)
    choices = _need(table, "choice")
    if not choices.many():
        raise choices.error("a rule needs at least one choice")
    return LockRule(
        recipe=_need(table, "recipe").text(),
        file=table.text("file"),
        card=cards[_need(table, "card").choice(cards)],
        variants=variants,
        arch=_read_arch(table),
        compiler=_need(table, "compiler").text(),
        choices=tuple(_read_rule_choice(each, len(variants)) for each in choices.many()),
        where=table.children["recipe"].where,
    )


def _read_rule_choice(node: Node, variant_count: int) -> RuleChoice:
    table = node.table(_CHOICE_KEYS)
    digests = _need(table, "digests")
    if len(digests.many()) != variant_count:
        raise digests.error(f"the rule has {variant_count} variant(s), and each needs its digests")
    return RuleChoice(
        params=_values(table.get("params")),
        schedule=_values(table.get("schedule")),
        unlisted=tuple(each.text() for each in table.many("unlisted")),
        when=table.optional("when", expression),
        cost=table.optional("cost", expression),
        case=_read_case(table),
        digests=tuple(map(_read_digests, digests.many())),
        where=node.key_where,
    )


def _read_digests(node: Node) -> Digests:
    if not re.fullmatch(r"[0-9a-f]+:[0-9a-f]+:[0-9a-f]+", node.text()):
        raise node.error("these are not three hexadecimal digests with colons between them")
    return Digests(*node.text().split(":"))


def _as_written(value: object) -> object:
    if isinstance(value, Digests):
        return ":".join(value)
    return value.name if isinstance(value, Target) else value


def _block(header: str, values: Mapping[str, object]) -> Iterator[str]:
    yield from ("", header)
    for key, value in values.items():
        if value not in ("", (), {}, None):
            yield f"{key} = {inline_toml(value, _as_written)}"


def _fields(item: object, keys: Iterable[str]) -> dict[str, object]:
    return {key: getattr(item, key) for key in keys}


def lock_text(items: Iterable[LockItem]) -> str:
    items = list(items)
    entries = sorted((i for i in items if isinstance(i, LockEntry)), key=LockEntry.sort_key)
    rules = sorted((i for i in items if isinstance(i, LockRule)), key=LockRule.sort_key)
    lines = [_HEADER, f"version = {VERSION if rules else 1}"]
    ordered: list[LockItem] = [*entries, *rules]
    for name, card in sorted({item.card.name: item.card for item in ordered}.items()):
        lines += _block(f"[cards.{inline_toml(name)}]", _fields(card, ("arch", *_LIMITS)))
    for entry in entries:
        lines += _block("[[tuned]]", _fields(entry, _KEYS))
    for rule in rules:
        values = _fields(rule, _RULE_KEYS)
        if len(rule.variants) == 1:
            values["variants"] = rule.variants[0]
        lines += _block("[[rule]]", values)
        for choice in rule.choices:
            lines += _block("[[rule.choice]]", _fields(choice, _CHOICE_KEYS))
    return "\n".join(lines) + "\n"
