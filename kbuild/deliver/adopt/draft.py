"""A commented recipe for one kernel. What its text cannot tell is guessed, and marked TODO."""

from __future__ import annotations

import json
import keyword
import re
from dataclasses import dataclass, replace

from kbuild.build.toolchain import cpp
from kbuild.build.toolchain.cpp import CppVariable, KernelDeclaration
from kbuild.deliver.adopt.launch_site import HostCodeTranslator, find_site
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.recipe.declarations import RESERVED
from kbuild.runtime.dtypes import DTYPES

_COUNTS = ("n", "size", "count", "len", "length", "numel", "num", "total", "elements")
_PLANES = (("rows", "cols"), ("height", "width"), ("h", "w"), ("m", "n"))
_MOST_LISTED = 16  # elements of a struct's array
_MOST_DEPTH = 4


def toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{k if k.isidentifier() else toml(k)} = {toml(v)}" for k, v in value.items())
        return f"{{ {', '.join(pairs)} }}".replace("{  }", "{}")
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    if isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", value):
        return value
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class _Argument:
    name: str
    dtype: str
    variable: CppVariable
    role: str | None  # None for a scalar
    sizes: list[str] | None = None  # if the source gives them
    remark: str = ""


def _role(variable: CppVariable, body: str, is_member: bool) -> str:
    body = re.sub(r"\b(?:threadIdx|blockIdx|blockDim|gridDim)\.\w", "0", body)
    name = (r"\b\w+\." if is_member else r"(?<![\w.])") + rf"{re.escape(variable.name)}\b"
    uses = len(re.findall(name, body))
    element = rf"(?:\*\s*{name}|{name}\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\])"
    stores = len(re.findall(rf"{element}(?:\.\w+)?\s*=(?!=)", body))
    adds = len(re.findall(rf"\batomic(?:Add|Sub|Or|Inc)\w*\s*\(\s*&?\s*{name}", body))
    changes = re.search(
        rf"(?<!&)&\s*{name}|(\+\+|--)\s*{name}|{element}(\.\w+)?\s*([-+*/|&^]=|\+\+|--)", body
    )
    is_only_read = uses == len(re.findall(element, body)) and not stores and not changes
    if variable.is_const or (uses and is_only_read):
        return ""
    return "out zero" if adds and adds == uses else "out" if stores == uses else "inout"


class RecipeDraft:
    def __init__(self, survey: SourceIndex, kernel: KernelDeclaration) -> None:
        self._survey, self._kernel, self._site = survey, kernel, find_site(survey, kernel)
        self._names: dict[str, str] = {}  # the recipe's, for those of C++
        self._taken = {*RESERVED, *DTYPES, *keyword.kwlist}
        self._variants: dict[str, list[object]] = {}
        self._params: dict[str, list[object]] = {}
        self._arguments: list[_Argument] = []
        self._structs: dict[str, object] = {}
        self._overrides: list[str] = []
        self._doubts: list[str] = []
        self._words = survey.reached(" ".join((kernel.body, *kernel.parameters)))
        self._translator = HostCodeTranslator(survey, self._site, self._names)
        self._take_macros()
        templated = map(self._template_argument, range(len(kernel.template_parameters)))
        self._name = kernel.name + f"<{', '.join(templated)}>" * kernel.is_template
        parameters = [cpp.read_variable(text) for text in kernel.parameters]
        self._types = [parameter.type for parameter in parameters]
        self._passed = [self._pass(self._decayed(parameter)) for parameter in parameters]
        for text, passed in zip(self._site.args, self._passed, strict=False):
            if text.isidentifier() and any(
                a.name == passed and a.role is None for a in self._arguments
            ):
                self._names.setdefault(text, passed)
        self._symbols = {
            name: self._pass(variable)
            for name, variable in survey.constants.items()
            if variable.name in self._words
        }

    def _fresh(self, wanted: str) -> str:
        name = re.sub(r"\W", "_", wanted, flags=re.ASCII) or "arg"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _take_macros(self) -> None:
        survey, site = self._survey, self._site
        launch = " ".join((*site.template_args, *site.shape))
        for name in re.findall(r"\w+", launch):  # such as `const int threads = BLOCK;`
            launch += " ".join(("", *re.findall(rf"\b{name}\s*[=({{]([^;]*);", site.before)[-1:]))
        used = self._words | (survey.reached(launch) - set(site.args))
        for name in sorted(used & survey.macros.keys() - self._taken):
            if (number := survey.number(name)) is not None and name.isascii():
                self._params[name], self._names[name] = [number], self._fresh(name)
                if not survey.is_guarded(name) or name in site.template_args:
                    self._overrides.append(name)

    def _template_argument(self, position: int) -> str:
        text = self._kernel.template_parameters[position]
        parameter = cpp.read_variable(text)
        given = "".join(self._site.template_args[position : position + 1]) or parameter.default
        if given in self._params:
            self._names[parameter.name] = given
            return given
        if parameter.base in ("typename", "class"):
            kind = self._survey.resolve(cpp.read_variable(f"{given or 'float'} x"))
            if not kind.dtype or kind.lanes > 1:
                return given
            choices, value = self._variants, kind.dtype.name
        elif parameter.base == "bool":
            choices, value = self._variants, "true" if given == "true" else "false"
        else:
            choices, value = self._params, self._translator.expression(given or "?") or ""
            if not value.isdecimal():
                if given:
                    return value or given
                self._doubts.append(f"the template argument `{parameter.name}` is a guess")
        name = self._names[parameter.name] = self._fresh(parameter.name)
        choices[name] = [{"true": True, "false": False, "": 256}.get(value, value)]
        return name

    def _decayed(self, parameter: CppVariable) -> CppVariable:
        is_pointer = parameter.is_pointer or bool(parameter.extents)
        return self._survey.resolve(replace(parameter, is_pointer=is_pointer, extents=()))

    def _dtype(self, variable: CppVariable) -> str | None:
        own = self._names.get(variable.base)
        return own if own in self._variants else variable.dtype.name if variable.dtype else None

    def _pass(self, variable: CppVariable) -> str:
        """The name to pass for a parameter or a `__constant__`."""
        dtype = self._dtype(variable)
        if variable.extents:
            sizes = [self._translator.expression(size or "?") or "1" for size in variable.extents]
            sizes += [str(variable.lanes)] * (variable.lanes > 1)
            remark = "copied to __constant__ memory" + "; TODO: its size in bytes" * (not dtype)
            self._arguments.append(
                _Argument(self._fresh(variable.name), dtype or "u8", variable, "", sizes, remark)
            )
            return self._arguments[-1].name
        value = self._value(variable, variable.name, 0)
        if isinstance(value, str):
            return value
        self._structs[name := self._fresh(variable.name)] = value
        return name

    def _value(self, variable: CppVariable, wanted: str, depth: int) -> object:
        """An argument's name; or for a struct or an array, what its parts are."""
        dtype = self._dtype(variable)
        if variable.extents:
            count = self._translator.expression(variable.extents[0] or "?") or ""
            count = str(self._params.get(count, [count])[0])
            if not count.isdecimal() or int(count) > _MOST_LISTED:
                self._doubts.append(f"list the elements of `{variable.name}` in `structs`")
                return []
            element = replace(variable, extents=variable.extents[1:])
            return [self._value(element, f"{wanted}{index}", depth) for index in range(int(count))]
        if variable.is_pointer or (dtype and variable.lanes == 1):
            role = _role(variable, self._kernel.body, depth > 0) if variable.is_pointer else None
            remark = "" if dtype else f"TODO: it points to `{variable.base}`; give its real dtype"
            self._arguments.append(
                _Argument(self._fresh(wanted), dtype or "u8", variable, role, None, remark)
            )
            if role is None and not depth:
                self._names.setdefault(variable.name, self._arguments[-1].name)
            return self._arguments[-1].name
        if variable.dtype:
            lane = cpp.read_variable(f"{variable.dtype.ctype} x")
            return {
                axis: self._value(lane, f"{wanted}_{axis}", depth + 1)
                for axis in "xyzw"[: variable.lanes]
            }
        members = self._survey.members(variable.base) if depth < _MOST_DEPTH else []
        if not members:
            self._doubts.append(f"give the members of `{variable.base}` in `structs`")
        return {member.name: self._value(member, member.name, depth + 1) for member in members}

    def _dimensions(self) -> list[str]:
        """The scalars that most likely size the buffers."""
        whole = {
            a.name.lower(): a.name
            for a in self._arguments
            if a.role is None and a.dtype in DTYPES and DTYPES[a.dtype].kind == "int"
        }
        plane = next((pair for pair in _PLANES if whole.keys() >= set(pair)), None)
        count = next((n for n in whole if n in _COUNTS or n.startswith(("num", "n_"))), None)
        found = plane or [name for name in (count, *whole) if name][:1]
        return [whole[name] for name in found] or [self._fresh("n")]

    def _requirements(self) -> list[str]:
        host = self._site.before.rpartition("\n}")[2]
        asserted = re.findall(r"\bassert\s*\(([^;]*)\)\s*;", f"{host} {self._kernel.body}")
        return list(dict.fromkeys(filter(None, map(self._translator.expression, asserted))))

    def _launch(self, dimensions: list[str], is_overloaded: bool) -> list[str]:
        grid, block, smem = (*map(self._translator.sizes, self._site.shape), None, None, None)[:3]
        lines = ["[launch]", f"call = {toml(self._name + '(' + ', '.join(self._passed) + ')')}"]
        if is_overloaded:
            types = re.sub(r"\w+", lambda m: self._names.get(m[0], m[0]), ", ".join(self._types))
            lines.append(f"overload = {json.dumps(types)}")
        threads = block or [
            next((n for n in self._params if re.search("block|thread", n, re.I)), "256")
        ]
        guesses = {"grid": [f"cdiv({' * '.join(dimensions)}, {threads[0]})"], "block": threads}
        if smem or "extern" in self._words:
            guesses["smem"] = [f"4 * ({threads[0]})"]
        for (key, guess), found in zip(guesses.items(), (grid, block, smem), strict=False):
            sizes = found or guess
            lines.append(
                f"{key} = {toml(sizes if sizes[1:] else sizes[0])}"
                + "  # TODO: a guess" * (not found)
            )
        if self._site.shape:
            lines.insert(0, f"# The file launches it with <<<{', '.join(self._site.shape)}>>>.")
        return lines

    def text(self, source: str, is_overloaded: bool) -> str:
        dimensions = self._dimensions()
        lines = [f"# {self._kernel}", "# Settle each TODO, and run `kbuild verify`."]
        lines += [f"# TODO: {doubt}." for doubt in self._doubts]
        lines += [f"source = {json.dumps(source, ensure_ascii=False)}", ""]
        lines += [
            "# TODO: check each buffer's shape, and whether it is read (no mark), written (out),"
        ]
        lines += ["# both (inout), or added to from zero (out zero).", "args = ["]
        for each in self._arguments:
            lanes = f"{each.variable.lanes} * " * (each.variable.lanes > 1)
            sizes = each.sizes or [*dimensions[:-1], lanes + dimensions[-1]]
            kind = (
                each.dtype if each.role is None else f"{each.role} {each.dtype}[{', '.join(sizes)}]"
            )
            lines.append(
                f'  "{each.name}: {kind.strip()}",' + f"  # {each.remark}" * bool(each.remark)
            )
        lines.append("]")
        for key, value, remark in (
            ("structs", self._structs, "Passed by value. A member that is left out is zero."),
            ("symbols", self._symbols, "Variables that are set before each call."),
            ("variants", self._variants, "The caller chooses among these. All are built."),
            (
                "params",
                self._params,
                "Add values to those that only change the speed, for `kbuild tune`.",
            ),
            ("overrides", self._overrides, "The file's own #define of these gives way."),
        ):
            lines += [f"# {remark}", f"{key} = {toml(value)}"] if value else []
        required = self._requirements()
        lines += ["", "# If it is right only for some sizes, say which. kbuild then keeps to them."]
        lines.append(
            f"require = {toml(required)}"
            if required
            else f'# require = ["{dimensions[-1]} % 4 == 0"]'
        )
        outputs = {each.name: "..." for each in self._arguments if each.role}
        lines += ["", "# TODO: what each output should be, as a NumPy expression of the inputs."]
        lines.append(f"# reference = {toml(outputs)}")
        scalars = [a for a in self._arguments if a.role is None and a.name not in dimensions]
        others = {
            a.name: 1 for a in scalars if a.dtype in DTYPES and DTYPES[a.dtype].kind != "float"
        }
        is_sized = any(each.role is not None and not each.sizes for each in self._arguments)
        bound = [n for n in dimensions if is_sized or any(a.name == n for a in self._arguments)]
        small, large = ([1024, 4096], "2**24") if len(bound) < 2 else ([64, 256], 4096)
        lines += ["", "# TODO: the sizes to verify and to time. A float scalar is drawn at random."]
        for key, size in (("cases", small), ("bench", large)):
            lines.append(f"{key} = {toml([{**dict.fromkeys(bound, size), **others}])}")
        return "\n".join([*lines, "", *self._launch(bound or ["1"], is_overloaded), ""])
