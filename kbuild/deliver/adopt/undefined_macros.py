"""Give values to the macros that a source leaves to whoever compiles it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kbuild.base.errors import display_path, first_line
from kbuild.build.toolchain.libraries import LIBRARIES
from kbuild.deliver.adopt.draft import Draft

_MACRO = re.compile(r"\b_?[A-Z][A-Z0-9_]+\b")
_OF_LIBRARIES = tuple(prefix for each in LIBRARIES for prefix in each.macros)
_GUESSED_NUMBER = "4"
_GUESSED_TYPE = "float"


def undefined_macros(draft: Draft, error: str) -> list[str]:
    """A source that is compiled at run time may leave sizes and types to its caller's flags."""
    message = first_line(error).partition("error:")[2]

    def not_given(words: list[str]) -> list[str]:
        return [w for w in dict.fromkeys(words) if draft.is_free(w) or w in draft.inputs]

    named = _MACRO.findall(message) if "#error" in message or "is undefined" in message else []
    # An undefined type may cause another error first.
    undefined = not_given([*named, *re.findall(r'"(\w+)" is undefined', error)])
    if configured := list(filter(draft.macros.is_configured_on, undefined)):
        return configured
    if passed := [each for each in undefined if draft.macros.python.macro(each)]:
        return passed
    if nearby := [each for each in undefined if draft.macros.definition_nearby(each)]:
        return nearby
    # If a header is missing, the macro may be there, and the error says so.
    if "were not found" in error and "#error" not in message:
        return []
    return [each for each in not_given(named) if not each.startswith(_OF_LIBRARIES)]


def _configure(draft: Draft, name: str) -> bool:
    """Set a macro as the project's build would write it, and return whether that is known."""
    setting = draft.macros.setting(name)
    if setting is None:
        return False
    if setting.value is None:
        draft.flags.append(f"-U{name}")
        draft.notes.append(f"`{name}` is not defined, {setting.origin}")
    else:
        _define(draft, name, setting.value)
        draft.notes.append(f"`{name}` is {setting.value or 'defined'}, {setting.origin}")
    return True


def with_macros(draft: Draft, names: list[str], error: str) -> Iterator[Draft]:
    """Yield the draft with a value for each macro: the one that its project passes, or a guess."""
    code = "\n".join(line for line in error.splitlines() if line.startswith(" "))
    # A name before a variable's, or before a pointer's star, is probably a type.
    types = [name for name in names if re.search(rf"\b{name}( +[a-z_]|\* | \*\w)", code)]
    for as_types in dict.fromkeys([tuple(types), (), tuple(names)]):
        other = draft.copy()
        for name in names:
            _add_macro(other, name, _GUESSED_TYPE if name in as_types else _GUESSED_NUMBER)
        yield other


def without_doubtful_macros(draft: Draft, error: str) -> Draft | None:
    """Return the draft with each macro settled that, as the error says, a header may define."""
    names = list(dict.fromkeys(re.findall(r'add "-U(\w+)" to `flags`', error)))
    if not names:
        return None
    listed = re.findall(r"(?m)^ *(.*): add its folder to `include`", error)
    missing = [header for line in listed for header in line.split(", ")]
    draft = draft.copy()
    for name in names:
        if _configure(draft, name):
            continue
        draft.flags.append(f"-U{name}")
        if reason := draft.macros.why_no_header_defines(name, missing):
            draft.notes.append(f"no missing header defines `{name}`, since {reason}")
        else:
            draft.guesses.append(f"no file defines `{name}`, but a header that is missing may")
    return draft


def _add_macro(draft: Draft, name: str, guess: str) -> None:
    if _configure(draft, name):
        return
    passed = draft.macros.python.macro(name)
    if passed is None and (nearby := draft.macros.definition_nearby(name)):
        place = f"{display_path(nearby.file)}:{nearby.line}"
        draft.guesses.append(f"`{name}` is taken from {place}, which the source does not include")
        guess = nearby.value
    elif passed is None:
        key = "params" if guess.isdecimal() else "flags"
        draft.guesses.append(f"no file defines `{name}`, so `{key}` has a guess")
    else:
        source = f"{display_path(passed.file)}:{passed.line} passes `{name}` at run time"
        if passed.value:
            draft.notes.append(f"{source}, as {passed.value}")
        else:
            draft.guesses.append(f"{source}; its value here, {guess}, is a guess")
    _define(draft, name, passed.value if passed and passed.value else guess)


def _define(draft: Draft, macro: str, value: str) -> None:
    if draft.inputs.pop(macro, None) is None:  # If the host code uses it, it has its name already.
        draft.new_name(macro)
    if value.isdecimal():
        draft.params[macro] = [int(value)]
    else:
        draft.flags.append(f"-D{macro}={value}")
