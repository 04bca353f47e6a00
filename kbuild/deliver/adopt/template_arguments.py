"""Turn a kernel's template arguments into variants and params."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kbuild.build.toolchain.cpp import CppVariable
from kbuild.deliver.adopt import kernel_text, terms
from kbuild.deliver.adopt.host_statements import HostFrame, deduce
from kbuild.deliver.adopt.host_values import FunctionName, HostValue, Type
from kbuild.deliver.adopt.launch_guess import GUESSED_BLOCK
from kbuild.deliver.adopt.launch_site import LaunchSite
from kbuild.deliver.adopt.open_integers import guess_about
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.deliver.adopt.spelling import Speller
from kbuild.deliver.adopt.syntax import Function, TemplateParameter, text_of
from kbuild.deliver.adopt.terms import TERMS, Symbol, expand

_OF_CUDA = re.compile(r"void|(cu|CU|nv|__)\w+")  # The toolkit's headers may declare such a type.


class TemplateArguments:
    """The first of `sites` gives the default of each."""

    def __init__(
        self,
        speller: Speller,
        index: SourceIndex,
        kernel: Function,
        frame: HostFrame,
        sites: Sequence[LaunchSite],
    ) -> None:
        self.draft = speller.draft
        self._speller = speller
        self._index = index
        self._kernel = kernel
        self._frame = frame
        # A variant's value may belong with one vector type only, as `double` does with `double3`.
        self._sites = [s for s in sites if self._vector_types(s) == self._vector_types(sites[0])]
        self.types: dict[str, str | CppVariable] = {}  # a variant's name, or a fixed type
        # Each variant's dtype at one site after another, and the type that stands for it.
        self._chosen: dict[str, tuple[list[str], Type]] = {}
        self.spelled = [
            self._template_argument(*each) for each in enumerate(kernel.template_parameters)
        ]

    def _given(self, site: LaunchSite, position: int, parameter: TemplateParameter) -> HostValue:
        if position < len(site.template_args):
            return site.template_args[position]
        deduced = deduce(parameter.name, self._kernel, site.arguments)
        return deduced or self._frame.evaluate(parameter.default)

    def _vector_types(self, site: LaunchSite) -> list[str]:
        given = (self._given(site, *each) for each in enumerate(self._kernel.template_parameters))
        types = (each.choices[0] for each in given if isinstance(each, Type) and each.choices)
        return [each.base for each in types if each.lanes > 1]

    def _template_argument(self, position: int, parameter: TemplateParameter) -> str:
        """Return the call's template argument: a new variant or param if it can be one."""
        given = [self._given(site, position, parameter) for site in self._sites]
        if parameter.type == "typename":
            return self._type_argument(parameter, given)
        if isinstance(given[0], FunctionName):
            return self._function_argument(given[0])
        first = given[0] if isinstance(given[0], TERMS) else Symbol(parameter.name)
        self._frame.variables[parameter.name] = first
        symbol = terms.last_alias(first)
        if symbol and symbol.name in self._index.source.macros:
            self._speller.make_param(symbol.name)
        roots = terms.symbols_in(first)
        if roots and all(each.recipe_name in self.draft.params for each in roots):
            return terms.spell(expand(first))

        known = [terms.value_of(each) for each in given if isinstance(each, TERMS)]
        values = list(dict.fromkeys(each for each in known if isinstance(each, int)))
        name = self.draft.new_name(parameter.name)
        if parameter.type == "bool":
            self.draft.variants[name] = [bool(each) for each in values] or [False, True]
        elif values:
            self.draft.params[name] = [int(values[0])]
        else:
            self.draft.guesses.append(guess_about(name))
            self.draft.open_template_arguments.append(name)
            is_block = re.search("(?i)block|thread", name)
            self.draft.params[name] = [GUESSED_BLOCK if is_block else 4]
        if symbol is None:
            symbol = self._frame.variables[parameter.name] = Symbol(name, first)
        symbol.recipe_name = symbol.recipe_name or name
        if self._index.is_enum(parameter.type):
            return f"({self._index.qualified(parameter.type)}){name}"
        return name

    def _function_argument(self, function: FunctionName) -> str:
        def spelled(value: HostValue) -> str:
            if not isinstance(value, Type):
                return self._speller.spell(value, adds_inputs=False) or "1"
            same = (
                name
                for name, (_, chosen) in self._chosen.items()
                if chosen.choices == value.choices
            )
            return next(same, value.choices[0].type if value.choices else "float")

        arguments = ", ".join(map(spelled, function.template_args))
        return f"{function.name}<{arguments}>" if arguments else function.name

    def _type_argument(self, parameter: TemplateParameter, given: list[HostValue]) -> str:
        choices = [choice for each in given if isinstance(each, Type) for choice in each.choices]
        # An accumulator's type, or another that a trait computes, is taken to be float.
        choices = [each for each in choices if not re.search("acc_type|opmath|::type$", each.base)]
        # A missing header or a library's dispatch macro may declare a type, such as `data_t`.
        choices = [each for each in choices if not self._is_undeclared(each)]
        if choices and (not choices[0].dtype or choices[0].lanes > 1 or choices[0].is_pointer):
            self.types[parameter.name] = choices[0]
            self._frame.variables[parameter.name] = Type(choices[:1])
            return self._index.qualified(choices[0].type)
        dtypes = [each.dtype.name for each in choices if each.dtype and each.lanes == 1]
        for name, (earlier, chosen) in self._chosen.items():
            if dtypes == earlier and len(set(dtypes)) > 1:  # No site mixes the two types.
                self.types[parameter.name] = name
                self._frame.variables[parameter.name] = chosen
                return name
        is_index = self._is_for_indices(parameter.name)
        name = self.types[parameter.name] = self.draft.new_name(parameter.name)
        self.draft.variants[name] = list(dict.fromkeys(dtypes)) or ["i64" if is_index else "f32"]
        if not dtypes:
            self.draft.open_template_arguments.append(name)
        chosen = given[0] if isinstance(given[0], Type) else Type([])
        chosen.size.recipe_name = f"sizeof({name})"
        self._frame.variables[parameter.name] = chosen
        self._chosen[name] = dtypes, chosen
        return name

    def _is_for_indices(self, name: str) -> bool:
        """Its name may say so, or the kernel may count a loop or subscript a buffer with it."""
        use = rf"for ?\( ?{name} |\b{name} \w+ ?=[^;\[]*\b(blockIdx|threadIdx)\b[^;\[]*;"
        is_named_so = re.search("(?i)ind|idx|(?<!po)int|offset|size", name)
        if is_named_so or re.search(use, text_of(self._kernel.body)):
            return True
        typed = {each.name for each in self._kernel.parameters if each.variable.base == name}
        return not typed.isdisjoint(kernel_text.used_as_indices(self._kernel))

    def _is_undeclared(self, variable: CppVariable) -> bool:
        if "decltype" in variable.base:  # It names a variable of the host's.
            return True
        if variable.dtype or self._index.is_struct(variable.base):
            return False
        if self._index.is_local_type(re.split("[<:]", variable.base)[0]):
            return True
        return variable.base.isidentifier() and not _OF_CUDA.fullmatch(variable.base)

    def overload_type(self, variable: CppVariable) -> str:
        meaning = self.types.get(variable.base, variable.base)
        spelled = meaning if isinstance(meaning, str) else meaning.type
        return variable.type.replace(variable.base, spelled) + ("*" if variable.extents else "")
