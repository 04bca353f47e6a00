"""`@record` behaves as a frozen dataclass does."""

import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace

import pytest

from kbuild.base.record import record


@record
class Sample:
    name: str
    note: str = field(default="", repr=False, compare=False)
    sizes: tuple = field(default_factory=tuple)


def test_it_is_built_shown_and_copied_as_a_dataclass_is():
    sample = Sample("a", sizes=(1, 2))
    assert repr(sample) == "Sample(name='a', sizes=(1, 2))"
    assert asdict(Sample("a")) == {"name": "a", "note": "", "sizes": ()}
    assert replace(sample, name="b") == Sample("b", "", (1, 2))
    assert pickle.loads(pickle.dumps(sample)) == sample


def test_only_the_compared_fields_and_the_class_decide_equality():
    @dataclass(frozen=True)
    class Other:
        name: str

    assert len({Sample("a", "x"), Sample("a", "y"), Sample("b"), Sample("a", sizes=(1,))}) == 3
    assert Sample("a") != Other("a")


@pytest.mark.parametrize("decorator", [record, dataclass(frozen=True)])
def test_either_kind_of_class_can_extend_it(decorator):
    @decorator
    class Longer(Sample):
        extra: int = 0

    assert asdict(Longer("a", extra=1)) == {"name": "a", "note": "", "sizes": (), "extra": 1}
    assert Longer("a", extra=1) != Longer("a")


def test_a_field_can_be_compared_without_being_hashed():
    @record
    class Settings:
        options: dict = field(hash=False)

    assert len({Settings({"a": 1}), Settings({"a": 1}), Settings({"a": 2})}) == 2


def test_it_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        Sample("a").name = "b"
    with pytest.raises(FrozenInstanceError):
        del Sample("a").name
