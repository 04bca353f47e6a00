import pickle
from dataclasses import dataclass, replace

from kbuild.base.pickled_once import PickledOnce


@dataclass(frozen=True)
class Table(PickledOnce):
    rows: tuple


def sent(value):
    return pickle.loads(pickle.dumps(value))


def test_an_object_that_is_sent_again_arrives_as_the_same_one():
    table = Table((1, 2))
    assert sent([table, 1])[0] is sent([table, 2])[0]
    assert sent(sent(table)) == table


def test_a_changed_copy_is_pickled_anew():
    table = Table((1, 2))
    sent(table)
    assert sent(replace(table, rows=(3,))).rows == (3,)
