"""A recipe's [formulas], as its template sees them. Each becomes a C++ lambda and a call of it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping

from kbuild.base.errors import RecipeError
from kbuild.plan.config import Config
from kbuild.recipe.expr import Expr, Kind
from kbuild.recipe.expr.emit import Emitter, variable
from kbuild.recipe.expr.emit_bounds import truth_bounds
from kbuild.recipe.formula_scalars import formula_scalars
from kbuild.runtime.dtypes import DTYPES, DType


def scalar_members(config: Config) -> str:
    """Return the declarations of the members of the struct `formula_scalars`."""
    scalars = formula_scalars(config.recipe)
    return " ".join(f"{config.dtype(arg).ctype} {variable(arg.name)};" for arg in scalars)


class TemplateFormula:
    def __init__(self, name: str, expr: Expr, config: Config) -> None:
        self._name = name
        self._expr = expr
        self._config = config
        self._free = sorted(expr.names - config.constants.keys())

    def __call__(self, /, **given: object) -> str:
        """Return the formula in f32. `given` has the C++ for each of its free names."""
        if missing := set(self._free) - given.keys():
            example = ", ".join(f'{each}="..."' for each in self._free)
            message = f"the formula `{self._name}` needs `{min(missing)}`"
            raise RecipeError(message, hint=f"call it as {self._name}({example})")
        emitter = Emitter(self._expr, dict.fromkeys(self._free, "float"), self._config.constants)
        body = f"using Real = float; return Real({emitter.emit(self._expr.tree)});"
        return self._called(dict.fromkeys(self._free, "float"), body, given)

    def typed(self, /, **variables: object) -> str:
        """Return the formula of the C++ `variables`, which have these dtypes."""
        dtypes = self._dtypes(variables)
        integer = "long long" if self._needs_64_bits(dtypes) else "int"
        emitter = self._emitter(dtypes, integer)
        ctypes = {"float": "float", "int": integer, "bool": "bool"}
        body = f"using Real [[maybe_unused]] = float; return {emitter.emit(self._expr.tree)};"
        parameters = {name: ctypes[dtype.kind] for name, dtype in dtypes.items()}
        return self._called(parameters, body, self._arguments(variables))

    def bounds(self, /, **variables: object) -> str:
        """Return the interval of its truth, where each integer variable may be a `kb::Interval`."""
        dtypes = self._dtypes(variables)
        body = f"return {truth_bounds(self._emitter(dtypes, 'long long'), self._expr.tree)};"
        parameters = {name: "kb::Interval" for name in dtypes if dtypes[name].kind != "float"}
        return self._called(parameters, body, self._arguments(variables))

    def _dtypes(self, variables: Mapping[str, object]) -> dict[str, DType]:
        """Return the dtype of each free name. One that is not a variable is a scalar argument."""
        config = self._config
        known = {name: config.dtype(arg) for name, arg in config.recipe.scalars.items()}
        for name, given in variables.items():
            if (dtype := DTYPES.get(getattr(given, "name", ""))) is None:
                message = f"`{name}` needs a dtype here, and is given {given!r}"
                raise RecipeError(message, hint=f"write {name}=i32 or {name}=f32")
            known[name] = dtype
        for node in self._expr.uses():
            if node.id in self._free and node.id not in known:
                hint = f"it can use {', '.join(known)} and compile-time values"
                message = f"the formula `{self._name}` cannot use `{node.id}`"
                raise self._expr.error(node, message, hint)
        return {name: known[name] for name in self._free}

    def _needs_64_bits(self, dtypes: Mapping[str, DType]) -> bool:
        """Return whether some integer input, or some constant part, may not fit in an `int`."""
        if any(dtype.name in ("u32", "i64", "u64") for dtype in dtypes.values()):
            return True
        emitter = self._emitter(dtypes, "long long")
        parts = [self._expr.tree]
        while parts:
            node = parts.pop()
            if not emitter.is_constant(node):
                children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
                parts += [child for child in children if isinstance(child, ast.expr)]
            elif emitter.kind(node) == "int" and abs(int(emitter.constant_value(node))) >= 2**31:
                return True
        return False

    def _emitter(self, dtypes: Mapping[str, DType], integer: str) -> Emitter:
        kinds: dict[str, Kind] = {name: dtype.kind for name, dtype in dtypes.items()}
        return Emitter(self._expr, kinds, self._config.constants, integer)

    def _arguments(self, variables: Collection[str]) -> dict[str, str]:
        return {name: name if name in variables else variable(name) for name in self._free}

    @staticmethod
    def _called(parameters: Mapping[str, str], body: str, arguments: Mapping[str, object]) -> str:
        declared = (f"[[maybe_unused]] {ctype} {variable(n)}" for n, ctype in parameters.items())
        passed = (str(arguments[name]) for name in parameters)
        return f"[]({', '.join(declared)}) {{ {body} }}({', '.join(passed)})"
