"""Every version of Python compiles these statements differently, and each must be read the same way."""

import functools
import sys
import textwrap

import pytest

from fxquant.capture.symbolic.bytecode import answer_that_raises, is_caching


class Probe:
    """Is true, compares as a tensor does, and notes what the caller's frame shows when it is asked."""

    def __init__(self):
        self.seen = []

    def __bool__(self):
        self.seen.append(answer_that_raises(sys._getframe(1)))
        return True

    def __hash__(self):
        self.seen.append(is_caching(sys._getframe(1)))
        return id(self)

    def __lt__(self, other):
        return self

    __gt__ = __eq__ = __ne__ = __lt__


def answers(body, **names):
    exec(f"def forward(x):\n{textwrap.indent(body, '    ')}\n    return x", names)
    probes = [Probe() for _ in range(100)]  # Python rewrites the instructions of a function that runs often
    for probe in probes:
        names["forward"](probe)
    assert all(probe.seen == probes[0].seen for probe in probes)
    return probes[0].seen


LONG = "; ".join(["y = str(1)"] * 200)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("assert x", [False]),
        ("assert x < 1", [False]),
        ("assert x == 1, f'{x} is wrong'", [False]),
        ("assert 0 < x < 1", [False, False]),
        ("assert x > 0 and x < 1", [False, False]),
        ("assert x < 1, [str(n) for n in range(3)]", [False]),
        ("assert x < 1, 'low' if len('ab') else 'high'", [False]),
        ("if not x < 1:\n    raise ValueError", [False]),
        ("if x != 1:\n    y = 1\nelse:\n    raise ValueError", [False]),
        (f"if not x < 1:\n    {LONG}\n    raise ValueError", [False]),
        ("for _ in range(2):\n    assert x < 1", [False, False]),
        ("with memoryview(b''):\n    assert x < 1", [False]),
        ("if x < 1:\n    y = 1", [None]),
        ("if x:\n    return 1", [None]),
        ("y = 1 if x < 1 else 2", [None]),
        ("y = bool(x < 1)", [None]),
        ("while x < 1:\n    break", [None]),
        ("assert x < 1 or len('ab')", [None]),
        ("if x < 1:\n    assert len('ab')", [None]),
        ("if x < 1:\n    for _ in ():\n        raise ValueError", [None]),
        ("for _ in range(1):\n    if x < 1:\n        continue\n    y = 1", [None]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_check_is_told_from_a_branch(body, expected):
    assert answers(body) == expected


@pytest.mark.parametrize("condition", ["x", "x > 1", "not not x > 1"])
def test_a_check_may_raise_on_true(condition):
    exec(f"def forward(x):\n    if {condition}:\n        raise ValueError\n    return x", names := {})
    with pytest.raises(ValueError):
        names["forward"](probe := Probe())
    assert probe.seen == [True]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("table = {}; table[x] = 1", True),
        ("cached(x)", True),
        ("y = x in {1: 2}", False),
        ("y = {1: 2}.get(x)", False),
    ],
)
def test_a_cache_is_told_from_a_table(body, expected):
    assert set(answers(body, cached=functools.cache(lambda key: None))[:1]) == {expected}
