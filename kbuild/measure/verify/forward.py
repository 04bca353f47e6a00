"""The call of the forward recipe that a case of its backward follows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from kbuild.base.errors import KbuildError, RecipeError
from kbuild.measure.verify.python import python_texts
from kbuild.measure.verify.variations import other_values
from kbuild.plan.config import Config, configure
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.backward import forward_of
from kbuild.recipe.cases import describe, multiply, select_cases
from kbuild.recipe.model import Case, Data, Recipe
from kbuild.runtime.signature import GRADIENT
from kbuild.runtime.strides import is_stride_name


def for_other_machine(recipe: Recipe) -> Recipe:
    """Return `recipe` with all that checking it would read from files."""
    forward = find_forward(recipe)
    if forward:
        forward = replace(forward, carried=python_texts(forward))
    return replace(recipe, carried=python_texts(recipe), carried_forward=forward)


def find_forward(recipe: Recipe) -> Recipe | None:
    return forward_of(recipe, SCHEDULES)


@lru_cache(maxsize=4)
def forward_configs(config: Config) -> list[Config]:
    """Return each variant of the forward that `config` is the backward of, if it is one."""
    forward = find_forward(config.recipe)
    if forward is None:
        return []
    options = {
        name: [config.variants[name]] if name in config.variants else values
        for name, values in forward.variants.items()
    }
    configs, errors = [], []
    for row in itertools.product(*options.values()):
        try:
            configs.append(configure(forward, dict(zip(options, row, strict=True)), config.arch))
        except KbuildError as error:
            errors.append(error)
    if not configs:
        raise errors[0]
    return configs


def forward_plans(plan: Plan) -> list[Plan]:
    """Return the forward calls that this call of a backward may follow, the plainest first.

    They differ in what the backward does not declare, such as a softmax's `x`.
    """
    plans: dict[str, Plan] = {}
    errors = []
    for config in forward_configs(plan.config):
        for case in _forward_cases(plan, config):
            try:
                forward = make_plan(config, case, plan.target, plan.seed)
                plans.setdefault(config.label + describe(forward.case), forward)
            except KbuildError as error:
                message = f"the forward, `{config.recipe.name}`, refuses this case: {error.message}"
                errors.append(RecipeError(message, error.where, error.hint))
    if errors and not plans:
        raise errors[0]
    return list(plans.values())


def _forward_cases(plan: Plan, config: Config) -> Iterator[Case]:
    recipe = config.recipe
    fixed = _fixed_bindings(plan, recipe)
    listed = select_cases(recipe, recipe.cases, {}, config.choices, all_params=True)
    nearest = _nearest_cases([_without_layout(case) for case in listed], fixed, plan.config.recipe)
    yield from ({**case, **fixed} for case in nearest)
    # A backward that does not declare a scalar must be right for any value of it.
    for name, arg in recipe.scalars.items():
        if name not in fixed:
            for case in multiply({name: other_values(arg, config)[:1]}):
                yield {**nearest[0], **fixed, **case}


def _fixed_bindings(plan: Plan, forward: Recipe) -> Case:
    """Return what the backward's case says about the forward's."""
    own = plan.config.recipe
    numbers = set(own.number_names) & set(forward.number_names)
    fixed = {name: plan.case[name] for name in sorted(numbers)}
    for arg in forward.args:
        buffer = plan.buffers.get(arg.name)
        if arg.is_input and buffer and buffer.data and buffer.data.source.text != "auto":
            fixed[arg.name] = Data(buffer.data.source)
        if arg.is_optional and arg.name in own.buffers:
            fixed[arg.given_name] = buffer is not None
        elif arg.is_optional and GRADIENT + arg.name in plan.buffers:
            fixed[arg.given_name] = True
    return fixed


def _without_layout(case: Case) -> Case:
    """The forward is not run, so its strides and offsets have no meaning."""
    return {
        name: Data(value.source) if isinstance(value, Data) else value
        for name, value in case.items()
        if not is_stride_name(name)
        and not (isinstance(value, Data) and value.source.text == "auto")
    }


def _nearest_cases(cases: Sequence[Case], fixed: Case, backward: Recipe) -> list[Case]:
    """Return the forward's cases that agree with `fixed`, or else the nearest one."""

    def data_names(case: Case) -> list[str]:
        return [name for name, value in case.items() if isinstance(value, Data)]

    def distance(case: Case) -> tuple[int, int]:
        imposed = [n for n in data_names(case) if n in backward.buffers and n not in fixed]
        return len(imposed), sum(case[name] != fixed[name] for name in case if name in fixed)

    cases = sorted(cases, key=lambda case: len(data_names(case))) or [{}]
    _, differing = least = min(map(distance, cases))
    if differing:  # data that is meant for other sizes is taken only if every case names some
        return [min(cases, key=lambda case: (len(data_names(case)), distance(case)))]
    return [case for case in cases if distance(case) == least]
