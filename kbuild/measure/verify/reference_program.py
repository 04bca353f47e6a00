"""Build the recipes that are references, and attach their programs to the one that they check.

This is done where the project's files are. A device's process, on any machine, only runs them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import KbuildError
from kbuild.build.builder import Builder
from kbuild.build.results import Build
from kbuild.device.program import Program, bind
from kbuild.measure.verify.reference_call import (
    Pairing,
    matching_case,
    matching_choices,
    require_same_buffers,
    same_layouts,
)
from kbuild.measure.verify.reference_recipe import (
    ReferenceUnavailable,
    commit_named,
    is_revision,
    names_recipe,
    other_recipe,
    recipe_at,
)
from kbuild.measure.verify.reference_stamp import ReferenceStamp, recipe_digest
from kbuild.measure.verify.verdicts import instructions
from kbuild.plan.config import configure
from kbuild.plan.digest import plan_digest
from kbuild.plan.plan import Buffer, KernelArgument, Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe
from kbuild.recipe.model import Recipe, Word


@dataclass(frozen=True)
class ReferenceProgram:
    """Another recipe's program, which gives the wanted values of some outputs in one case."""

    code: Word
    program: Program
    pairing: Pairing
    stamp: ReferenceStamp
    is_identical: bool = False  # It has the code and the launches of the program that it checks.


@dataclass(frozen=True)
class ProgramWithReferences(Program):
    references: Sequence[ReferenceProgram]
    unavailable: dict[str, ReferenceUnavailable]  # why each other output that names one has none


def references_of(program: Program | None) -> Sequence[ReferenceProgram]:
    return program.references if isinstance(program, ProgramWithReferences) else ()


def unavailable_references(program: Program) -> dict[str, ReferenceUnavailable]:
    return program.unavailable if isinstance(program, ProgramWithReferences) else {}


def unavailable(
    code: Word, error: KbuildError, kind: type[ReferenceUnavailable] = ReferenceUnavailable
) -> ReferenceUnavailable:
    """Say that the reference is at fault, since `error` reads as if the checked recipe were."""
    message = f"the reference `{code.text}` gives no values for this case: {error.message}"
    return kind(message, error.where or code.where, error.hint)


class ReferenceBuilder:
    """Serves the cases of one configuration. It finds and builds each reference once."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._found: dict[str, tuple[Recipe, str] | KbuildError] = {}
        self._builds: dict[tuple[str, str], Build] = {}

    def attach(self, program: Program) -> Program:
        """Return `program` with its references. Raise if one is misspelled, or part of a cycle."""
        plan = program.plan
        references, missing = [], {}
        for code, compared in _recipe_references(plan):
            try:
                reference = self._reference(code, compared, plan)
            except ReferenceUnavailable as error:
                missing.update(dict.fromkeys(compared, error.with_traceback(None)))
                continue
            is_identical = _is_identical(reference.program, program)
            references.append(replace(reference, is_identical=is_identical))
        if not references and not missing:
            return program
        return ProgramWithReferences(plan, program.built, program.work, references, missing)

    def for_plan(self, plan: Plan) -> list[ReferenceProgram]:
        """Return the references of a plan that is not built yet, or raise why one is missing."""
        return [self._reference(code, names, plan) for code, names in _recipe_references(plan)]

    def _find(self, code: Word, owner: Recipe) -> tuple[Recipe, str]:
        """Return the recipe, and its commit if it is an earlier version."""
        if code.text not in self._found:
            try:
                if is_revision(code):
                    commit = commit_named(code, owner)
                    self._found[code.text] = recipe_at(commit, code, owner), commit
                else:
                    self._found[code.text] = other_recipe(code, owner), ""
            except KbuildError as error:
                self._found[code.text] = error
        found = self._found[code.text]
        if isinstance(found, KbuildError):
            raise found
        return found

    def _build(self, code: Word, recipe: Recipe, plan: Plan) -> Build:
        """Build it without its lock, so that tuning a reference changes no verdict."""
        choices = matching_choices(recipe, plan)
        key = code.text, describe(choices)
        if key not in self._builds:
            arch = plan.config.arch
            if recipe.arch and arch not in recipe.arch:
                arch = Selection((), ()).arch_to_run(recipe, plan.target)
            (self._builds[key],) = self._builder.build([configure(recipe, choices, arch)])
        return self._builds[key]

    def _reference(self, code: Word, compared: Sequence[str], plan: Plan) -> ReferenceProgram:
        recipe, commit = self._find(code, plan.config.recipe)
        try:
            build = self._build(code, recipe, plan)
            config, built = build.config, build.need()
            pairing = Pairing.of(config.recipe, plan.config.recipe, compared)
            case = matching_case(config, plan, pairing, compared)
            theirs = make_plan(config, case, plan.target, plan.seed)
            require_same_buffers(theirs, plan, pairing)
            program = bind(theirs, built)
        except KbuildError as error:
            raise unavailable(code, error) from None
        content = commit or recipe_digest(recipe, built.entry.key)
        arch, compiler = config.arch, self._builder.compiler
        stamp = ReferenceStamp(
            code.text, content, config.choices, arch.number, arch.suffix, compiler
        )
        return ReferenceProgram(code, program, pairing, stamp)


def _recipe_references(plan: Plan) -> Iterator[tuple[Word, list[str]]]:
    """Yield each reference that names a recipe, with those of its outputs that the plan has."""
    for code, names in plan.config.recipe.reference_groups:
        compared = [name for name in names if name in plan.buffers]
        if compared and names_recipe(code):
            yield code, compared


def _is_identical(reference: Program, own: Program) -> bool:
    """Return whether the reference would do just what `own` does, given the same layouts."""
    if instructions(reference.built.artifact.ptx) != instructions(own.built.artifact.ptx):
        return False
    plan, config = own.plan, reference.plan.config
    pairing = Pairing.of(config.recipe, plan.config.recipe, [each.name for each in plan.outputs])
    with contextlib.suppress(KbuildError):
        laid_out = {**reference.plan.case, **same_layouts(config.recipe, plan, pairing)}
        theirs = make_plan(config, laid_out, plan.target, plan.seed)
        return _launches(theirs, pairing.buffers) == _launches(plan, {})
    return False


def _launches(plan: Plan, new_names: dict[str, str]) -> str:
    """Return a digest of the launches alone, with some buffers renamed."""

    def renamed(argument: KernelArgument) -> KernelArgument:
        if isinstance(argument, Buffer) and argument.name in new_names:
            return replace(argument, arg=replace(argument.arg, name=new_names[argument.name]))
        return argument

    launches = [replace(each, args=tuple(map(renamed, each.args))) for each in plan.launches]
    return plan_digest(replace(plan, buffers={}, launches=tuple(launches)))


def compared_with_itself(programs: Sequence[Program]) -> dict[str, ReferenceUnavailable]:
    """Return the outputs whose reference is the very same kernel and launches in every case."""
    references = [reference for program in programs for reference in references_of(program)]
    differing = {each.code.text for each in references if not each.is_identical}
    found = {}
    for reference in (each for each in references if each.code.text not in differing):
        code = reference.code
        error = ReferenceUnavailable(
            f"the reference `{code.text}` has the same code and launches as the kernel,"
            " so their agreement shows nothing",
            code.where,
            "name a revision or a recipe that differs, or write the reference in Python",
        )
        found.update(dict.fromkeys(reference.pairing.outputs.values(), error))
    return found
