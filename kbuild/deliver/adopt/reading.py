"""Draft a recipe from what the text says about a kernel and its launch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import ml_dtypes
from tree_sitter import Node

from kbuild.base.errors import display_path
from kbuild.deliver.adopt import kernel_text, launch_guess, terms
from kbuild.deliver.adopt.arguments import ArgumentDrafter
from kbuild.deliver.adopt.draft import Draft, DraftArgument, Input
from kbuild.deliver.adopt.host_library import LARGEST_FLOAT, dim3
from kbuild.deliver.adopt.host_statements import HostFrame
from kbuild.deliver.adopt.host_values import HostValue, Tensor
from kbuild.deliver.adopt.launch_site import LaunchSite, find_sites
from kbuild.deliver.adopt.offset_limits import OffsetLimits
from kbuild.deliver.adopt.repository import Repository
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.deliver.adopt.spelling import Speller
from kbuild.deliver.adopt.syntax import Function, items, text_of, words_in
from kbuild.deliver.adopt.template_arguments import TemplateArguments
from kbuild.deliver.adopt.terms import TERMS, Operation, Symbol, Term, apply, expand
from kbuild.runtime.dtypes import DTYPES

_EPSILON = 1e-5
_MOST_INCLUDERS = 2


def read_drafts(repository: Repository, index: SourceIndex, kernel: Function) -> Iterator[Draft]:
    """Yield a draft from all of the host code, and then drafts from less and less of it.

    Host code that was followed only in part can mislead, so a later draft may run better. A header
    may not compile alone, so the last drafts have a file that includes it as their source.
    """
    yield from _drafts_of_file(repository, index, kernel)
    found = [
        (includer, same)
        for includer in repository.includers_of(index)
        for same in includer.kernels
        if same.declaration.name == kernel.declaration.name and same.takes(len(kernel.parameters))
    ]
    # A file that leads to the launch also has the types that the launch names.
    found.sort(key=lambda each: -each[0].depth_of_calls(each[1]))
    for includer, same in found[:_MOST_INCLUDERS]:
        yield from _drafts_of_file(repository, includer, same)


def _drafts_of_file(
    repository: Repository, index: SourceIndex, kernel: Function
) -> Iterator[Draft]:
    def read(sites: Sequence[LaunchSite]) -> Draft:
        try:
            return _Reader(repository, index, kernel, sites).draft
        except RecursionError:  # The host's values are nested too deeply to be written out.
            return _Reader(repository, index, kernel, []).draft

    # The sites are found anew, since reading them names their symbols for that draft.
    find = partial(find_sites, repository, index, kernel)
    yield read(find(follows_callers=True))
    yield read(find(follows_callers=False))
    yield read([each.with_free_arguments() for each in find(follows_callers=False)])
    # The first launch may be for an odd case. One that a lost `switch` chooses is no safer.
    sites = find(follows_callers=False)
    if len(sites) > 1 and not any(each.findings.lost_choices for each in sites):
        yield read(sites[::-1])
    draft = read([each.only_types() for each in find(follows_callers=False)])
    if draft.inputs.keys() <= {each.name for each in draft.arguments}:  # The kernel has bounds.
        yield draft


class _Reader:
    def __init__(
        self,
        repository: Repository,
        index: SourceIndex,
        kernel: Function,
        sites: Sequence[LaunchSite],
    ) -> None:
        source = index.source
        kernel = replace(kernel, pack=sites[0].pack) if sites else kernel
        self.draft = draft = Draft(
            kernel.declaration,
            index.path,
            source.include_folders,
            list(source.flags),
            repository.macro_sources(index),
        )
        for name, text in source.revealing_macros.items():
            draft.guesses.append(f"the file has no kernel without `{name}`; {text} is a guess")
        for name, header in source.header_templates.items():
            draft.advice.append(
                f"the project's build writes {name} from {display_path(header.path)}:"
                " configure the project, and add that header's folder to `include`"
            )
        self._index = index
        self._kernel = kernel
        self._site = site = sites[0] if sites else LaunchSite()
        self._words = index.words_used_by(kernel)
        self._frame = HostFrame(repository, index, site.findings)  # It has the kernel's own names.
        self._speller = Speller(draft, index, self._frame, site.findings)

        for name in sorted(self._words):
            self._speller.make_param(name)
        template = TemplateArguments(self._speller, index, kernel, self._frame, sites or [site])
        draft.callee = draft.kernel.name
        if draft.kernel.is_template:
            pack = (index.qualified(each.type) for each in kernel.pack)
            draft.callee += f"<{', '.join((*template.spelled, *pack))}>"
            draft.lost_choice = next(iter(site.findings.lost_choices), "")
        types = (template.overload_type(each.variable) for each in kernel.parameters)
        draft.parameter_types = ", ".join(types)
        if sum(each.declaration.name == draft.kernel.name for each in index.kernels) > 1:
            draft.overload = draft.parameter_types
        drafter = ArgumentDrafter(draft, index, kernel, template.types, self._constant)
        for position, declared in enumerate(kernel.parameters):
            value = site.arguments[position] if position < len(site.arguments) else None
            draft.passed.append(drafter.add_parameter(position, declared, value))
        for name, declared in index.symbols.items():
            if declared.name in self._words:
                draft.symbols[name] = drafter.add_symbol(declared)

        shapes = {tensor: tensor.likely_shape() for tensor in site.findings.tensors}
        self._unify_equal_sizes()
        self._name_scalars(drafter.scalars)
        for argument, tensor in drafter.tensors:
            if argument.descriptor:
                sizes = [self._speller.spell(each) or "1" for each in tensor.likely_shape() or ()]
                draft.describe(argument, sizes)
                if argument.place and "." not in argument.place[1]:  # The kernel may ask its sizes.
                    self._frame.variables[kernel.parameters[argument.place[0]].name] = tensor
        self._frame.declare(items(kernel.body))
        self._read_launch()
        self._read_conditions()
        self._read_kernel()
        drafter.layouts.tie_scalars()
        for argument, tensor in drafter.tensors:
            self._read_sizes(argument, tensor, shapes.get(tensor) or tensor.likely_shape())
        for argument, count in drafter.spans:
            argument.host_sizes = [count, *([str(argument.lanes)] if argument.lanes > 1 else [])]
            argument.is_allocated = True
        for argument, extents in drafter.arrays:
            sizes = [self._speller.spell(self._frame.evaluate(each)) or "1" for each in extents]
            argument.sizes = sizes + ([str(argument.lanes)] if argument.lanes > 1 else [])

    def _constant(self, node: Node | None) -> int | None:
        value = self._frame.evaluate(node)
        known = terms.value_of(value) if isinstance(value, TERMS) else None
        return known if isinstance(known, int) else None

    def _read_kernel(self) -> None:
        """Find the sizes that the kernel computes from its parameters, and how it uses them."""
        draft, kernel = self.draft, self._kernel
        self._frame.declare(kernel_text.declarations(kernel))
        spelled = {
            name: self._speller.spell(value, adds_inputs=False)
            for name, value in self._frame.variables.items()
        }
        inline = map(self._frame.evaluate, kernel_text.inline_sizes(kernel))
        whole = (
            each for each in inline if isinstance(each, TERMS) and not self._frame.is_float(each)
        )
        sizes = [
            *spelled.values(),
            *(self._speller.spell(each, adds_inputs=False) for each in whole),
        ]
        draft.local_sizes = [
            each for each in dict.fromkeys(sizes) if each and not each.isidentifier()
        ]
        divisors = map(self._frame.evaluate, kernel_text.index_divisors(kernel))
        factors = (
            f for each in divisors if isinstance(each, TERMS) for f in terms.factors(expand(each))
        )
        texts = (self._speller.spell(each, adds_inputs=False) for each in factors)
        # An inner axis is a factor of more divisors, or else it is split off first.
        uses = Counter(each for each in texts if each and not each.isdecimal())
        draft.divisors = [each for each, _ in uses.most_common()]
        bound, is_per_thread = kernel_text.index_bound(kernel.body, "x")
        if bound and is_per_thread:
            draft.thread_bound = self._spell_constant(bound) or ""
        words = words_in(kernel.body)
        pairs = list(zip(draft.passed, kernel.parameters, strict=True))
        multiplied = kernel_text.only_multiplied(kernel)
        draft.only_multiplied = [passed for passed, each in pairs if each.name in multiplied]
        draft.unmentioned = [passed for passed, each in pairs if each.name not in words]
        limits = OffsetLimits(kernel, draft.launch, self._spell_constant)
        for buffer in draft.buffers:
            if buffer.place and not buffer.table:
                position, member = buffer.place
                pointer = f"{kernel.parameters[position].name}.{member}".rstrip(".")
                buffer.text_extent = limits.extent(pointer)
            if buffer.place and not buffer.place[1]:
                pointer = kernel.parameters[buffer.place[0]].name
                buffer.multipliers = kernel_text.multipliers(kernel, pointer)
                buffer.subscripts = kernel_text.subscripts(kernel, pointer)
                buffer.segments = kernel_text.segments_in(kernel, pointer, self._index.functions)

    def _spell_constant(self, node: Node) -> str | None:
        return self._speller.spell(self._frame.evaluate(node), adds_inputs=False)

    def _unify_equal_sizes(self) -> None:
        """Where the host checks that a size equals something, make that its definition."""
        for condition in map(expand, self._site.findings.conditions):
            if isinstance(condition, Operation) and condition.operator == "==":
                left, right = map(expand, condition.operands)
                for one, other in ((right, left), (left, right)):
                    is_free = isinstance(one, Symbol) and not one.recipe_name
                    is_plain = "%" not in terms.operators_in(other)
                    if is_free and is_plain and one not in terms.symbols_in(other):
                        assert isinstance(one, Symbol)
                        one.definition = other
                        one.is_checked = True
                        break

    def _name_scalars(self, scalars: list[tuple[DraftArgument, HostValue]]) -> None:
        """Each scalar is an input of the recipe, unless the host derives it from others."""
        derived: list[tuple[DraftArgument, Term]] = []
        for argument, value in scalars:
            kind = self.draft.dtype_of(argument).kind
            symbol = terms.last_alias(value) if isinstance(value, TERMS) else None
            definition = symbol.definition if symbol and not symbol.recipe_name else value
            is_checked = symbol and symbol.is_checked
            if isinstance(value, TERMS) and (
                isinstance(definition, Symbol | Operation) or is_checked
            ):
                derived.append((argument, value))
                continue
            if symbol:
                symbol.recipe_name = argument.name
            if kind == "float" and re.search("(?i)eps", argument.name):
                argument.default = definition if isinstance(definition, float) else _EPSILON
            if isinstance(definition, float) and abs(definition) == LARGEST_FLOAT:
                argument.default = self._within_every_variant(argument, definition)
            if kind != "float":
                hint = definition if isinstance(definition, int) else None
                self.draft.inputs[argument.name] = Input(hint, kind == "bool")
        # The simplest come first, so that the others can be spelled with their names.
        for argument, value in sorted(
            derived, key=lambda each: len([*terms.parts(expand(each[1]))])
        ):
            self._name_derived(argument, value)
        for argument, _ in scalars:
            if argument.place:
                position, member = argument.place
                self._frame.bind(
                    self._kernel.parameters[position].name,
                    member,
                    argument.name,
                    self.draft.dtype_of(argument).kind == "float",
                )

    def _within_every_variant(self, argument: DraftArgument, value: float) -> float | None:
        dtypes = [DTYPES[str(n)] for n in self.draft.variants.get(argument.dtype, [argument.dtype])]
        if any(each.kind != "float" for each in dtypes):
            return None
        largest = min(float(ml_dtypes.finfo(each.numpy).max) for each in dtypes)
        return max(-largest, min(value, largest))

    def _name_derived(self, argument: DraftArgument, value: Term) -> None:
        kind = self.draft.dtype_of(argument).kind
        symbol, known = terms.last_alias(value), expand(value)
        roots = terms.symbols_in(value)
        if isinstance(known, Symbol) and not known.recipe_name and kind == "int":
            known.recipe_name = argument.name
            self.draft.inputs[argument.name] = Input(is_stride=known.is_stride)
            return
        is_fixed = bool(symbol and symbol.is_checked)
        has_new_roots = any(not each.recipe_name for each in roots)
        is_input = (not roots and not is_fixed) or (kind != "int" and has_new_roots)
        is_input = is_input or any(each.is_unknown and not each.recipe_name for each in roots)
        spelled = None if is_input or kind == "bool" else self._speller.spell(value)
        if spelled is not None:
            self.draft.arguments.remove(argument)
            self.draft.lets[argument.name] = spelled
            if isinstance(known, Operation) and isinstance(known.operands[-1], Symbol):
                self._speller.require_no_remainder([value])  # such as the channels of each group
        elif kind != "float":
            hint = known if isinstance(known, int) else None
            self.draft.inputs[argument.name] = Input(hint, kind == "bool")
        if symbol and not symbol.recipe_name:
            symbol.recipe_name = argument.name

    def _read_launch(self) -> None:
        draft, speller = self.draft, self._speller
        grid, block, smem = [*self._site.shape, None, None, None][:3]
        words = sorted(self._words)
        named = (each for word in words for each in self._index.functions.get(word, ()))
        helpers = [each for each in named if each.is_for_device and not each.is_kernel]
        bodies = [each.body for each in (self._kernel, *helpers)]
        text = " ".join(map(text_of, bodies))
        draft.written_launch = self._site.text
        threads, blocks = self._spell_axes(block), self._spell_axes(grid)
        threads = threads or launch_guess.block_in_text(speller, self._frame, text)
        if not threads:
            draft.guessed_launch.append("block")
            threads = launch_guess.guess_block(speller, self._frame, text)
        if blocks:
            speller.require_no_remainder(list(dim3([grid]).members.values()))
        else:
            draft.guessed_launch.append("grid")
            blocks = launch_guess.guess_grid(speller, self._frame, bodies, text, threads)
        draft.launch = {"grid": blocks, "block": threads}
        nbytes = (
            speller.spell(smem) if isinstance(smem, TERMS) and terms.is_followed(smem) else None
        )
        if nbytes not in (None, "0"):
            draft.launch["smem"] = [str(nbytes)]
        elif re.search(r"extern [\w ]*__shared__|__shared__ extern", text):
            draft.guessed_launch.append("smem")
            draft.launch["smem"] = [str(launch_guess.GUESSED_SMEM)]
            if self._site.shape and (nbytes or len(self._site.shape) < 3):
                draft.notes.append(
                    "the host gives the kernel no dynamic shared memory, and it uses some"
                )

    def _spell_axes(self, value: HostValue) -> list[str]:
        """Return the sizes of a `dim3` without its last ones, or nothing if one is not known."""
        axes = list(dim3([value]).members.values())
        if not all(isinstance(each, TERMS) and terms.is_followed(each) for each in axes):
            return []
        sizes = [self._speller.spell(each) or "" for each in axes]
        while len(sizes) > 1 and sizes[-1] == "1":
            sizes.pop()
        return sizes if all(sizes) else []

    def _read_conditions(self) -> None:
        asserted = map(self._frame.evaluate, kernel_text.asserted(self._kernel))
        for condition in (*self._site.findings.conditions, *asserted):
            if isinstance(condition, TERMS):
                self._speller.require(condition)

    def _element_count(self, argument: DraftArgument, nbytes: Term) -> list[Term]:
        """Return the factors of the number of elements in an allocation."""
        factors = terms.factors(nbytes)
        for factor in factors:
            if isinstance(factor, Symbol) and factor.recipe_name == f"sizeof({argument.dtype})":
                return [other for other in factors if other is not factor]
        return terms.factors(apply("//", nbytes, self.draft.dtype_of(argument).size))

    def _read_sizes(
        self, argument: DraftArgument, tensor: Tensor, shape: list[Term] | None
    ) -> None:
        argument.filling, argument.initial = tensor.filling, tensor.initial
        if argument.descriptor or tensor.is_divided:
            return
        if tensor.nbytes is not None:
            shape = self._element_count(argument, expand(tensor.nbytes))
        elif shape and argument.is_complex and shape[-1] != 2:
            shape = [*shape, 2]
        sizes = [self._speller.spell(each, adds_inputs=False) for each in shape or ()]
        # A `bool` cannot be a dimension.
        if all(each and self.draft.booleans.isdisjoint(terms.parsed(each).names) for each in sizes):
            argument.host_sizes = [each for each in sizes if each]
            argument.is_allocated = bool(sizes and (tensor.filling or tensor.initial))
