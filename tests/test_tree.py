from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest

from fusejit.tree import flatten, map_leaves

Point = namedtuple("Point", "x y")


@dataclass(frozen=True, slots=True)
class Layer:
    weight: object
    bias: object = None


@dataclass
class Scaled:
    value: float

    def __post_init__(self):
        self.value *= 2
        self.extra = self.value + 1


TREES = [
    1,
    None,
    (),
    (1,),
    [1, (2, None), {"b": 3, "a": [4]}],
    Point(1, [2, 3]),
    OrderedDict(z=1, a=2),
    defaultdict(list, k=[1]),
    Layer(1, Layer(2)),
    Scaled(1.0),
]


@pytest.mark.parametrize("tree", TREES, ids=repr)
def test_round_trip(tree):
    leaves, structure = flatten(tree)
    rebuilt = structure.unflatten(leaves)

    assert type(rebuilt) is type(tree)
    assert repr(rebuilt) == repr(tree)
    assert hash(structure) == hash(flatten(rebuilt)[1])
    assert structure.leaf_count == len(leaves)


@pytest.mark.parametrize("tree", TREES, ids=repr)
def test_paths_reach_their_leaves(tree):
    leaves, structure = flatten(tree)

    assert [eval(path, {"t": tree}) for path in structure.paths("t")] == leaves


def test_trees_that_python_tells_apart_have_different_structures():
    trees = [(1, 2), [1, 2], Point(1, 2), {0: 1, 1: 2}, {1: 1, 0: 2}, {False: 1, True: 2}, (1, 2, None)]

    assert len({flatten(tree)[1] for tree in trees}) == len(trees)


def test_dataclass_keeps_attributes_that_are_not_fields():
    assert vars(map_leaves(lambda leaf: -leaf, Scaled(1.0))) == {"value": -2.0, "extra": -3.0}


def test_is_leaf_keeps_a_container_whole():
    assert flatten([(1, 2), [3]], is_leaf=lambda part: type(part) is tuple)[0] == [(1, 2), 3]


@pytest.mark.parametrize(("leaves", "message"), [([1], "too few"), ([1, 2, 3], "too many")])
def test_wrong_number_of_leaves_is_named(leaves, message):
    with pytest.raises(ValueError, match=rf"{message} leaves for \{{'a': \*, 'b': \(\*,\)\}}"):
        flatten({"a": 1, "b": (2,)})[1].unflatten(leaves)
