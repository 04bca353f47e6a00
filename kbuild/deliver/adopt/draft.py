"""Draft a commented recipe for one kernel. What its source does not say is guessed, with a TODO."""

from __future__ import annotations

import json
import re

from kbuild.build.toolchain import cpp
from kbuild.build.toolchain.cpp import KernelDeclaration
from kbuild.deliver.adopt.arguments import ArgumentDrafter, DraftArgument, RecipeNames
from kbuild.deliver.adopt.launch_site import HostCodeTranslator, find_site
from kbuild.deliver.adopt.source_index import SourceIndex

# Scalars with these names probably give the buffers' length, or their two dimensions.
_COUNTS = ("n", "size", "count", "len", "length", "numel", "num", "total", "elements")
_PLANES = (("rows", "cols"), ("height", "width"), ("h", "w"), ("m", "n"))
_GUESSED_SIZE = 256  # for a block, and for a template argument


def toml(value: object) -> str:
    """Spell `value` as inline TOML. Text that is a whole number becomes that number."""
    if isinstance(value, dict):
        pairs = [f"{k if k.isidentifier() else toml(k)} = {toml(v)}" for k, v in value.items()]
        return f"{{ {', '.join(pairs)} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    if isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", value):
        return value
    return json.dumps(value, ensure_ascii=False)


class RecipeDraft:
    def __init__(self, index: SourceIndex, kernel: KernelDeclaration) -> None:
        self._index = index
        self._kernel = kernel
        self._site = find_site(index, kernel)
        self._names = RecipeNames()
        self._translator = HostCodeTranslator(index, self._site, self._names.by_cpp_name)
        self._used_words = index.words_used_by(" ".join((kernel.body, *kernel.parameters)))
        self._variants: dict[str, list[object]] = {}
        self._params: dict[str, list[object]] = {}
        self._overrides: list[str] = []
        self._todos: list[str] = []

        self._make_params_of_macros()
        self._callee = kernel.name
        if kernel.is_template:
            positions = range(len(kernel.template_parameters))
            self._callee += f"<{', '.join(map(self._template_argument, positions))}>"

        drafter = ArgumentDrafter(
            index, kernel.body, self._names, self._translator, self._variants, self._params
        )
        self._parameters = [cpp.read_variable(text) for text in kernel.parameters]
        self._passed = [drafter.add_parameter(parameter) for parameter in self._parameters]
        # A host variable that is passed for a scalar stands for that scalar in the launch's shape.
        scalars = {argument.name for argument in drafter.arguments if argument.is_scalar}
        for host_text, name in zip(self._site.args, self._passed, strict=False):
            if host_text.isidentifier() and name in scalars:
                self._names.by_cpp_name.setdefault(host_text, name)
        self._symbols = {
            name: drafter.add_variable(variable)
            for name, variable in index.constants.items()
            if variable.name in self._used_words
        }
        self._arguments = drafter.arguments
        self._structs = drafter.structs
        self._todos += drafter.todos

    def _make_params_of_macros(self) -> None:
        """Make a param of each integer macro that the kernel or its launch uses."""
        index, site = self._index, self._site
        launch = " ".join((*site.template_args, *site.shape))
        for name in re.findall(r"\w+", launch):  # Follow such as `const int threads = BLOCK;`.
            if definitions := re.findall(rf"\b{name}\s*[=({{]([^;]*);", site.preceding_text):
                launch += f" {definitions[-1]}"
        used = self._used_words | (index.words_used_by(launch) - set(site.args))
        for name in sorted(used & (index.macros.keys() - self._names.taken)):
            number = index.integer_macro(name)
            if number is not None and name.isascii():
                self._params[name] = [number]
                self._names.by_cpp_name[name] = self._names.new(name)
                if not index.is_guarded(name) or name in site.template_args:
                    self._overrides.append(name)

    def _template_argument(self, position: int) -> str:
        """Return the call's template argument: a new variant or param if it can be one."""
        parameter = cpp.read_variable(self._kernel.template_parameters[position])
        at_site = self._site.template_args
        given = at_site[position] if position < len(at_site) else parameter.default
        if given in self._params:
            self._names.by_cpp_name[parameter.name] = given
            return given
        value: object
        if parameter.base in ("typename", "class"):
            element = self._index.resolve(cpp.read_variable(f"{given or 'float'} x"))
            if not element.dtype or element.lanes > 1:
                return given
            choices, value = self._variants, element.dtype.name
        elif parameter.base == "bool":
            choices, value = self._variants, given == "true"
        elif given:
            expression = self._translator.expression(given) or given
            if not expression.isdecimal():
                return expression
            choices, value = self._params, expression
        else:
            self._todos.append(f"the template argument `{parameter.name}` is a guess")
            choices, value = self._params, _GUESSED_SIZE
        name = self._names.new(parameter.name)
        self._names.by_cpp_name[parameter.name] = name
        choices[name] = [value]
        return name

    def _guess_dimensions(self) -> list[str]:
        """Return the scalars that most likely give the buffers' sizes, or else a new name."""
        integers = {
            a.name.lower(): a.name for a in self._arguments if a.is_scalar and a.kind == "int"
        }
        for pair in _PLANES:
            if integers.keys() >= set(pair):
                return [integers[name] for name in pair]
        for name in integers:
            if name in _COUNTS or name.startswith(("num", "n_")):
                return [integers[name]]
        return list(integers.values())[:1] or [self._names.new("n")]

    def text(self, source: str, is_overloaded: bool) -> str:
        dimensions = self._guess_dimensions()
        # A case may bind only a dimension that is a scalar, or that a buffer's shape uses.
        has_guessed_shape = any(not a.is_scalar and not a.sizes for a in self._arguments)
        names = {argument.name for argument in self._arguments}
        bound = [name for name in dimensions if has_guessed_shape or name in names]
        sections = [
            self._heading(source),
            [*self._args(dimensions), *self._optional_keys()],
            self._require(dimensions),
            self._reference(),
            self._cases(dimensions, bound),
            self._launch(bound or ["1"], is_overloaded),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections) + "\n"

    def _heading(self, source: str) -> list[str]:
        return [
            f"# {self._kernel}",
            "# Settle each TODO, and run `kbuild verify`.",
            *(f"# TODO: {todo}." for todo in self._todos),
            f"source = {json.dumps(source, ensure_ascii=False)}",
        ]

    def _args(self, dimensions: list[str]) -> list[str]:
        return [
            "# TODO: check each buffer's shape, and whether it is read (no mark), written (out),",
            "# both (inout), or added to from zero (out zero).",
            "args = [",
            *(_argument_line(argument, dimensions) for argument in self._arguments),
            "]",
        ]

    def _optional_keys(self) -> list[str]:
        lines = []

        def add(key: str, value: object, comment: str) -> None:
            if value:
                lines.extend([f"# {comment}", f"{key} = {toml(value)}"])

        add("structs", self._structs, "Structs passed by value. A member that is left out is zero.")
        add("symbols", self._symbols, "These variables are set before each call.")
        add("variants", self._variants, "The caller chooses among these. All are built.")
        add(
            "params", self._params, "If one only affects speed, list more values for `kbuild tune`."
        )
        add("overrides", self._overrides, "These params replace the file's own #define.")
        return lines

    def _require(self, dimensions: list[str]) -> list[str]:
        launching_function = self._site.preceding_text.rpartition("\n}")[2]
        code = f"{launching_function} {self._kernel.body}"
        asserted = map(self._translator.expression, re.findall(r"\bassert\s*\(([^;]*)\)\s*;", code))
        required = list(dict.fromkeys(filter(None, asserted)))
        comment = "# If the kernel is right only for some sizes, say which. kbuild refuses others."
        if required:
            return [comment, f"require = {toml(required)}"]
        return [comment, f'# require = ["{dimensions[-1]} % 4 == 0"]']

    def _reference(self) -> list[str]:
        outputs = {argument.name: "..." for argument in self._arguments if argument.role}
        return [
            "# TODO: what each output should be, as a NumPy expression of the inputs.",
            f"# reference = {toml(outputs)}",
        ]

    def _cases(self, dimensions: list[str], bound: list[str]) -> list[str]:
        other_integers = {
            a.name: 1
            for a in self._arguments
            if a.is_scalar and a.name not in dimensions and a.kind in ("int", "bool")
        }

        def case(size: object) -> str:
            return toml([{**dict.fromkeys(bound, size), **other_integers}])

        is_matrix = len(bound) > 1
        return [
            "# TODO: the sizes to verify and to time. A float scalar is drawn at random.",
            f"cases = {case([64, 256] if is_matrix else [1024, 4096])}",
            f"bench = {case(4096 if is_matrix else '2**24')}",
        ]

    def _launch(self, dimensions: list[str], is_overloaded: bool) -> list[str]:
        lines = []
        if self._site.shape:
            lines.append(f"# The file launches it with <<<{', '.join(self._site.shape)}>>>.")
        call = f"{self._callee}({', '.join(self._passed)})"
        lines += ["[launch]", f"call = {toml(call)}"]
        if is_overloaded:
            types = ", ".join(parameter.type for parameter in self._parameters)
            types = re.sub(
                r"\w+", lambda word: self._names.by_cpp_name.get(word[0], word[0]), types
            )
            lines.append(f"overload = {json.dumps(types)}")

        shape = map(self._translator.sizes, self._site.shape)
        found = dict(zip(("grid", "block", "smem"), shape, strict=False))
        likely_blocks = (name for name in self._params if re.search("(?i)block|thread", name))
        block = found.get("block") or [next(likely_blocks, str(_GUESSED_SIZE))]
        guesses = {"grid": [f"cdiv({' * '.join(dimensions)}, {block[0]})"], "block": block}
        if found.get("smem") or "extern" in self._used_words:
            guesses["smem"] = [f"4 * ({block[0]})"]
        for key, guess in guesses.items():
            sizes = found.get(key) or guess
            line = f"{key} = {toml(sizes if len(sizes) > 1 else sizes[0])}"
            lines.append(line if found.get(key) else f"{line}  # TODO: a guess")
        return lines


def _argument_line(argument: DraftArgument, dimensions: list[str]) -> str:
    declared = argument.dtype
    if not argument.is_scalar:
        last = f"{argument.lanes} * {dimensions[-1]}" if argument.lanes > 1 else dimensions[-1]
        sizes = argument.sizes or [*dimensions[:-1], last]
        declared = f"{argument.role} {argument.dtype}[{', '.join(sizes)}]".strip()
    line = f'  "{argument.name}: {declared}",'
    return f"{line}  # {argument.remark}" if argument.remark else line
