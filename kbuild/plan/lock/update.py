"""Change a lock: add to it, remove from it, or merge other copies into it."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from kbuild.base.files import replace_file
from kbuild.plan.lock.file import lock_text, read_lock
from kbuild.plan.lock.model import LockEntry, LockItem, LockRule, Variants
from kbuild.recipe.cases import describe


def update_lock(path: Path, change: Callable[[list[LockItem]], list[LockItem]]) -> bool:
    """Apply `change` to the lock's entries and rules, and return whether the file changed.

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


def _owner(item: LockItem) -> tuple[str, str, str]:
    return item.recipe, item.file, item.card.name


def without_rules(
    items: Sequence[LockItem], is_owned: Callable[[LockItem], bool], variants: Collection[Variants]
) -> list[LockItem]:
    """Return `items`, with these variants taken out of each rule that `is_owned` accepts."""
    left = (
        item.without(variants) if isinstance(item, LockRule) and is_owned(item) else item
        for item in items
    )
    return [item for item in left if item]


def remove_entry(path: Path, gone: LockEntry) -> None:
    """Remove an entry. For a choice of a rule, remove that variant's whole rule."""

    def change(items: list[LockItem]) -> list[LockItem]:
        if gone.in_rule:
            return without_rules(items, lambda item: _owner(item) == _owner(gone), [gone.variants])
        return [item for item in items if item != gone]

    update_lock(path, change)


def merge_locks(path: Path, others: Sequence[Path]) -> bool:
    """Take what is new or renewed in the `others`, which began as copies of this lock."""
    copies = [read_lock(other) for other in others]

    def merged(own: list[LockItem]) -> list[LockItem]:
        items = own
        for copy in copies:
            for new in (item for item in copy if item not in own):
                items = [*_without_replaced(items, new, own, copy), new]
        return items

    return update_lock(path, merged)


def _without_replaced(
    items: Sequence[LockItem], new: LockItem, base: Sequence[LockItem], copy: Sequence[LockItem]
) -> list[LockItem]:
    """Return `items` without what `new` replaces. It comes from `copy`, which began as `base`."""
    if isinstance(new, LockEntry):
        return [i for i in items if isinstance(i, LockRule) or _slot(i) != _slot(new)]

    def is_superseded(item: LockItem) -> bool:
        is_covered = _owner(item) == _owner(new) and item.variants in new.variants
        return is_covered and item in base and item not in copy

    left = without_rules(items, lambda item: _owner(item) == _owner(new), new.variants)
    return [item for item in left if not is_superseded(item)]


def _slot(entry: LockEntry) -> object:
    sizes = sorted((name, size) for name, size in entry.case.items() if type(size) is int)
    return _owner(entry), describe(entry.variants), sizes
