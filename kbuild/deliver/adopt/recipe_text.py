"""Write a draft as a commented recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from kbuild.base.inline_toml import inline_toml
from kbuild.deliver.adopt.draft import Draft, DraftArgument

_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


def recipe_text(draft: Draft, folder: Path) -> str:
    """Return the recipe, for a file in `folder`."""
    sections = [_heading(draft, folder), _arguments(draft), _checks(draft), _launch(draft)]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _heading(draft: Draft, folder: Path) -> list[str]:
    lines = [f"# {draft.kernel}"]
    for todo in (*draft.guesses, *filter(None, [draft.problem])):
        lines += (f"# {line}".rstrip() for line in _printable(f"TODO: {todo}").splitlines())
    lines += (f"# Note: {note}." for note in draft.notes)
    lines.append(f"source = {inline_toml(os.path.relpath(draft.source, folder))}")
    for key, paths in (("link", draft.link), ("include", draft.include)):
        if paths:
            lines.append(f"{key} = {inline_toml([os.path.relpath(p, folder) for p in paths])}")
    if draft.headers:
        prelude = "\n".join(f"#include <{each}>" for each in draft.headers)
        lines.append(f"prelude = {inline_toml(prelude)}")
    if draft.arch:
        lines.append(f"arch = {inline_toml(str(draft.arch))}")
    if draft.flags:
        lines.append(f"flags = {toml(draft.flags)}")
    return lines


def _arguments(draft: Draft) -> list[str]:
    declared = {each.name for each in draft.arguments}
    declared.update(re.findall(r"\w+", " ".join(s for a in draft.buffers for s in a.shape)))
    lines = ["args = [", *map(_argument_line, draft.arguments)]
    lines += (
        _item(f"{name}: i64", "a value of the host code")
        for name in draft.inputs
        if name not in declared
    )
    lines.append("]")
    arrays = {each.table: {"slices": each.name} for each in draft.buffers if each.table}
    optional: list[tuple[str, object, str]] = [
        (
            "arrays",
            arrays | draft.arrays,
            "A list of numbers, or a pointer to every row of a buffer.",
        ),
        ("structs", draft.structs, "Structs passed by value. A member left out is zero."),
        ("symbols", draft.symbols, "These variables are set before each call."),
        ("variants", draft.variants, "The caller chooses among these. All are built."),
        ("params", draft.params, "If one only affects speed, list more for `kbuild tune`."),
        ("overrides", draft.overrides, "These params replace the file's own #define."),
        ("let", draft.lets, "Values that follow from the others."),
        ("require", draft.require, "kbuild refuses sizes that break these conditions."),
    ]
    for key, value, comment in optional:
        if value:
            lines += [f"# {comment}", f"{key} = {toml(value)}"]
    return lines


def _checks(draft: Draft) -> list[str]:
    outputs = {argument.name: "..." for argument in draft.arguments if argument.role}
    lines = [
        "# Say what each output should be, as a NumPy expression of the inputs.",
        f"# reference = {toml(outputs)}",
    ]
    if draft.data:
        lines += [
            "# These inputs choose what the kernel accesses.",
            f"data = {toml(draft.data)}",
        ]
    lines.append("# The sizes to verify and to time. A float scalar is drawn at random.")
    for key, cases in (("cases", draft.cases), ("bench", draft.bench)):
        if cases:
            lines.append(f"{key} = {toml([_case(draft, each) for each in cases])}")
    return lines


def _case(draft: Draft, numbers: Mapping[str, int]) -> dict[str, int]:
    return {
        name: bool(numbers[name]) if name in draft.booleans else numbers[name]
        for name in draft.inputs
    }


def _launch(draft: Draft) -> list[str]:
    lines = []
    if draft.written_launch:
        lines.append(f"# The file launches it with <<<{_printable(draft.written_launch)}>>>.")
    call = f"{draft.callee}({', '.join(draft.passed)})"
    lines += ["[launch]", f"call = {toml(call)}"]
    if draft.overload:
        lines.append(f"overload = {inline_toml(draft.overload)}")
    for key, sizes in draft.launch.items():
        line = f"{key} = {toml(sizes if len(sizes) > 1 else sizes[0])}"
        lines.append(f"{line}  # TODO: a guess" if key in draft.guessed_launch else line)
    return lines


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)


def toml(value: object) -> str:
    """Spell `value` as inline TOML. Text that is a whole number becomes that number."""
    return inline_toml(value, _as_number)


def _as_number(value: object) -> object:
    return int(value) if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value) else value


def _argument_line(argument: DraftArgument) -> str:
    declared = argument.dtype
    if argument.is_buffer:
        declared = f"{argument.role} {argument.dtype}[{', '.join(argument.shape) or 1}]".strip()
    elif argument.default is not None:
        declared += f" = {argument.default}"
    comment = f"TODO: {argument.guess}" if argument.guess else argument.remark
    return _item(f"{argument.name}: {declared}", comment)


def _item(text: str, comment: str) -> str:
    """Return a line of a list that has one item on each."""
    line = f"  {inline_toml(text)},"
    return f"{line}  # {comment}" if comment else line
