"""The protocol of a schedule: a recipe's table from which kbuild derives launches or kernels.

A schedule is read with its recipe. Once the compile-time choices are made, it is *lowered*: written
out as the lets, conditions, scratch and launches that a hand-written recipe would have. The planner
sees only those. The schedules themselves are in `kbuild.plan.schedule`, whose `SCHEDULES` the
loader is given.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from kbuild.base.errors import Location, RecipeError, suggest

if TYPE_CHECKING:
    from kbuild.recipe.document import Node
    from kbuild.recipe.expr import Expr, Value
    from kbuild.recipe.keys import Schema
    from kbuild.recipe.model import Arg, Recipe, Word
    from kbuild.recipe.scope import Scope

Rows = Sequence[Sequence[object]]


class KeyFields(dict[str, object]):
    """One part of a recipe as a verdict's key has it: each field under the name that is hashed.

    Users' stored verdicts are found by these names and by their order, so neither may change.
    A field that is None or empty is left out, so a new optional field changes no existing key.
    """


class Schedule(ABC):
    """One recipe's schedule. Only `read`, `lower` and `key_fields` have no default."""

    key: ClassVar[str]  # the table's name, which also starts the names of its lets and knobs
    schema: ClassVar[Schema]  # the table's JSON Schema, with a description
    writes_kernels: ClassVar[bool] = False  # if so, the recipe has no `source` and no `launch`
    sizes_launches: ClassVar[bool] = False  # if so, `launch`, `grid` and `block` are optional
    derives_backward: ClassVar[bool] = False  # if so, `backward = "auto"` names no file
    headers: ClassVar[tuple[str, ...]] = ()  # included ahead of the recipe's template
    # What `kbuild plan --json` has in place of `plan_fields` for a recipe without this schedule.
    absent_plan_fields: ClassVar[Mapping[str, object]] = {}

    # Reading

    @classmethod
    @abstractmethod
    def read(cls, node: Node, args: Sequence[Arg], top_keys: Collection[str]) -> Schedule:
        """Read the table. `top_keys` are the recipe's own keys, for a hint if one is misplaced."""

    @abstractmethod
    def key_fields(self) -> KeyFields:
        """Return everything in the table that a verdict depends on."""

    # Names

    @property
    def names(self) -> Collection[str]:
        """The lets that lowering will add and that the recipe's own expressions may use."""
        return ()

    def expressions(self) -> Iterable[Expr]:
        """Return the table's planning expressions, whose names the loader checks."""
        return ()

    def dtypes(self) -> Iterable[Word]:
        """Return the table's dtypes. The loader checks them, and a template gets their headers."""
        return ()

    def check_names(self, recipe: Recipe, known: Collection[str]) -> None:
        """Raise an error for a wrong name where the loader's own check would explain less."""
        return None

    # Knobs

    @property
    def knobs(self) -> dict[str, tuple[Value, ...]]:
        """What the tuner may choose, with the values to try. The first value is "auto".

        A knob may change the launches, but never the compiled code.
        """
        return {}

    def read_knob(self, name: str, raw: object, where: Location) -> Value:
        """Check a knob's value, as --set, a scenario or the lock gives it."""
        choices = {str(choice): choice for choice in self.knobs[name]}
        if str(raw) not in choices:
            raise RecipeError(f"`{name}` cannot be {raw}", where, suggest(str(raw), choices))
        return choices[str(raw)]

    # Lowering

    @abstractmethod
    def lower(self, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
        """Return `constants.recipe` with this schedule written out.

        `constants` has the compile-time values, and `knobs` has those that are not "auto".
        The text of each added expression and condition is hashed into verdicts' keys.
        """

    def derive_backward(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the arguments and the schedule that give its gradients."""
        raise NotImplementedError

    @property
    def derived_from(self) -> Recipe | None:
        """The forward, if this is the schedule of a derived backward."""
        return None

    # After lowering. Each `scope` is of the lowered recipe.

    def template_values(self, scope: Scope) -> Mapping[str, object]:
        """Return what a template can use beside the recipe's compile-time values."""
        return {}

    def lists_let(self, name: str) -> bool:
        """Return false for a let that `edge_sizes` and `plan_tables` cover, or that is a detail."""
        return True

    def edge_sizes(self, dimension: str, constants: Mapping[str, Value]) -> list[int]:
        """Return the sizes around which `verify` varies `dimension`, or none to let it guess."""
        return []

    def plan_fields(self, scope: Scope) -> Mapping[str, object]:
        """Return what `kbuild plan --json` adds for one case."""
        return {}

    def plan_tables(self, scope: Scope, size_text: Callable[[int], str]) -> Mapping[str, Rows]:
        """Return the tables that `kbuild plan` adds, by title. `size_text` formats a byte count."""
        return {}


# For each table's name, a function that returns its class. It is a function so that a schedule's
# code is imported only for a recipe that uses it.
Schedules = Mapping[str, Callable[[], type[Schedule]]]
