"""Read compiler flags from the Python and CMake files around a source. None of them is run."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.base.files import read_text

# Other flags choose architectures, warnings or host code, which a recipe has no use for.
_FOR_DEVICE_CODE = re.compile(
    r"--?(expt-relaxed-constexpr|(expt-)?extended-lambda|use_fast_math|std=c\+\+2\d"
    r"|(fmad|ftz|prec-div|prec-sqrt)=(true|false)|maxrregcount=\d+)"
)
_DEFINITION = re.compile(r"-D([A-Za-z_]\w*)(?:=([\w.+:-]+))?")
_WITHOUT_CUDA = re.compile(r"(?i)-D(\w*(CPU_ONLY|(NO|WITHOUT)_(CUDA|GPU))(=.*)?|\w+=cpu)")
_CMAKE_COMMAND = re.compile(r"^\s*(\w+)\s*\(([^()]*(?:\([^()]*\)[^()]*)*)\)", re.MULTILINE)
_CMAKE_OWN_FOLDER = re.compile(r"\$\{(CMAKE_CURRENT_(SOURCE|LIST)|\w+_SOURCE)_DIR\}")
_CMAKE_BLOCKS = ("if", "foreach", "while", "function", "macro")
_NEAREST_FOLDERS = 3  # in which any Python file may load the source as an extension


@dataclass
class BuildSettings:
    flags: list[str] = field(default_factory=list)
    macros: dict[str, str] = field(default_factory=dict)
    include: list[Path] = field(default_factory=list)
    options: set[str] = field(default_factory=set)  # macros that only some builds define

    def macros_for(self, text: str) -> dict[str, str]:
        """Return the macros that `text` mentions."""
        words = set(re.findall(r"\w+", text))
        return {name: value for name, value in self.macros.items() if name in words}

    def add_option(self, flag: str) -> None:
        if definition := _DEFINITION.match(flag):
            self.options.add(definition[1])

    def add_flag(self, flag: str, folder: Path) -> None:
        """`folder` is that of the build file. What a nearer file has set is kept."""
        if definition := _DEFINITION.fullmatch(flag):
            self.macros.setdefault(definition[1], definition[2] or "1")
        elif flag.startswith("-I") and os.path.isdir(folder / flag[2:]):
            if not os.path.isabs(flag[2:]):  # An absolute path belongs to its author's machine.
                self.include.append(Path(os.path.normpath(folder / flag[2:])))
        elif _FOR_DEVICE_CODE.fullmatch(flag):
            names = (each.lstrip("-").partition("=")[0] for each in self.flags)
            if flag.lstrip("-").partition("=")[0] not in names:
                self.flags.append(flag)


def read_build_files(folders: Sequence[Path]) -> BuildSettings:
    """`folders` start with the source's own, and lead up to the root of its repository."""
    settings = BuildSettings()
    for level, folder in enumerate(folders):
        scripts = sorted(folder.glob("*.py" if level < _NEAREST_FOLDERS else "setup.py"))
        for file in (*scripts, folder / "CMakeLists.txt"):
            for flag, is_taken in _flags_in(file):
                if is_taken and not _WITHOUT_CUDA.fullmatch(flag):
                    settings.add_flag(flag, folder)
                else:
                    settings.add_option(flag)
        # A module's functions may never be called, so it gives only flags that do no harm.
        for file in sorted(folder.glob("cmake/*.cmake")):
            for flag, is_taken in _flags_in(file):
                if not is_taken:
                    settings.add_option(flag)
                elif flag.startswith("--expt-"):
                    settings.add_flag(flag, folder)
    return settings


def cmake_defaults(folders: Sequence[Path]) -> dict[str, str]:
    """Return each variable that CMake's files give one constant, and under no condition."""
    values: dict[str, set[str | None]] = defaultdict(set)
    patterns = ("CMakeLists.txt", "cmake/*.cmake")
    for file in (each for folder in folders for p in patterns for each in sorted(folder.glob(p))):
        depth = 0
        with contextlib.suppress(KbuildError):  # It cannot be read.
            for command, arguments in _cmake_commands(read_text(file)):
                if command in _CMAKE_BLOCKS:
                    depth += 1
                elif command.removeprefix("end") in _CMAKE_BLOCKS:
                    depth -= 1
                elif command in ("set", "option") and arguments.strip():
                    name, *words = re.findall(r'"[^"]*"|\S+', arguments)
                    values[name].add(None if depth else _cmake_value(command, words))
    only = {name: each.pop() for name, each in values.items() if len(each) == 1}
    return {name: value for name, value in only.items() if value is not None}


def _cmake_value(command: str, words: list[str]) -> str | None:
    if command == "option":
        words = words[1:] or ["OFF"]
    elif "CACHE" in words:
        words = words[: words.index("CACHE")]
    return words[0].strip('"') if len(words) == 1 and "$" not in words[0] else None


def _cmake_commands(text: str) -> list[tuple[str, str]]:
    commands = _CMAKE_COMMAND.findall(re.sub("#.*", "", text))
    return [(command.lower(), arguments) for command, arguments in commands]


def _flags_in(file: Path) -> list[tuple[str, bool]]:
    """Return each flag, and whether a plain build for CUDA has it."""
    # A file that cannot be read or parsed gives no flags.
    with contextlib.suppress(KbuildError, SyntaxError, ValueError, RecursionError):
        text = read_text(file) if os.path.isfile(file) else ""
        if file.suffix != ".py":
            return list(_cmake_flags(text))
        if re.search("CUDAExtension|extra_cuda_cflags|nvcc", text):
            tree = ast.parse(text)
            taken = list(_python_flags(list(_nodes_for_cuda(tree))))
            others = (each for each in _python_flags(list(ast.walk(tree))) if each not in taken)
            return [*((each, True) for each in taken), *((each, False) for each in others)]
    return []


def _is_for_cuda(condition: str) -> bool:
    """Guess a condition's value. Those about CUDA hold, and those for ROCm or Windows do not."""
    is_negated = bool(re.match(r"(?i)\s*not\b", condition) or " is None" in condition)
    is_about_cuda = re.search("(?i)cuda|nvcc|gpu|__main__", condition)
    return bool(is_about_cuda and not re.search("(?i)debug", condition)) != is_negated


def _python_flags(nodes: Sequence[ast.AST]) -> Iterator[str]:
    constants = {
        target.id: str(node.value.value)
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for node in nodes:
        if isinstance(node, ast.List | ast.Call):
            for item in node.elts if isinstance(node, ast.List) else node.args:
                yield from _string(item, constants).split()
        name, value = _assigned(node)
        for item in value.elts if isinstance(value, ast.List) else ():
            if "include" in name:
                yield f"-I{_relative_path(item, constants)}"
            elif "macros" in name and isinstance(item, ast.Tuple) and len(item.elts) == 2:
                macro, meaning = (_string(each, constants) for each in item.elts)
                yield f"-D{macro}" if meaning == "None" else f"-D{macro}={meaning}"


def _nodes_for_cuda(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    inner: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If):
        inner = [*node.body] if _is_for_cuda(ast.unparse(node.test)) else [*node.orelse]
    for each in inner:
        yield from _nodes_for_cuda(each)


def _assigned(node: ast.AST) -> tuple[str, ast.expr | None]:
    """Return the name and the value of an assignment or a keyword argument."""
    if isinstance(node, ast.keyword):
        return node.arg or "", node.value
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]), node.value
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node.target), node.value
    return "", None


def _string(node: ast.expr, constants: dict[str, str]) -> str:
    """Return an expression's text, with a `?` for each part that is not a constant."""
    if isinstance(node, ast.Constant):
        return str(node.value)
    if isinstance(node, ast.Name):
        return constants.get(node.id, "?")
    if isinstance(node, ast.FormattedValue):
        return _string(node.value, constants)
    if isinstance(node, ast.JoinedStr):
        return "".join(_string(each, constants) for each in node.values)
    return "?"


def _relative_path(node: ast.expr, constants: dict[str, str]) -> str:
    """Return `src/include` for such as `os.path.join(here, "src", "include")`."""
    if isinstance(node, ast.BinOp):
        parts = [_relative_path(each, constants) for each in (node.left, node.right)]
    elif isinstance(node, ast.Call):
        parts = [_relative_path(each, constants) for each in node.args]
    else:
        parts = [_string(node, constants).removeprefix("?/").replace("?", ".")]
    return "/".join(parts) or "."


def _loop_variables(commands: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the first value of each `foreach`, by its `${NAME}`."""
    lists: dict[str, str] = {}
    loops: dict[str, str] = {}
    for command, arguments in commands:
        words = re.findall(r'[^\s";]+', arguments)
        name, *values = [each for each in words if each not in ("IN", "LISTS", "ITEMS")] or [""]
        if command == "set" and values:
            lists.setdefault(name, values[0])
        elif command == "foreach" and values and values[0] != "RANGE":
            is_list = "LISTS" in words or values[0].startswith("$")
            first = lists.get(values[0].strip("${}"), "$") if is_list else values[0]
            loops.setdefault(f"${{{name}}}", first)
    return loops


def _cmake_flags(text: str) -> Iterator[tuple[str, bool]]:
    taken: list[bool] = []  # for each `if` that is open
    commands = _cmake_commands(text)
    loops = _loop_variables(commands)
    for name, written in commands:
        arguments = re.sub(r"\$\{\w+\}", lambda each: loops.get(each[0], each[0]), written)
        words = re.findall(r'[^\s";<>]+', _CMAKE_OWN_FOLDER.sub(".", arguments))
        if name == "if":
            taken.append(_is_for_cuda(arguments))
        elif name in ("else", "elseif") and taken:
            taken[-1] = not taken[-1] and (name == "else" or _is_for_cuda(arguments))
        elif name == "endif":
            del taken[-1:]
        elif name.endswith(("include_directories", "definitions")):
            own = words[2:] if name.startswith("target_") else words
            prefix = "-D" if name.endswith("definitions") else "-I"
            yield from ((prefix + word.removeprefix(prefix), all(taken)) for word in own)
        elif not re.search("(?i)debug", arguments):
            yield from ((word.lstrip(":"), all(taken)) for word in words)
