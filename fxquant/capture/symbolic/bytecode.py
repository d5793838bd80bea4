"""What the model's code is about to do with a proxy's answer, as far as its running frame shows."""

import dis
from types import FrameType

_BEFORE_A_BRANCH = ("COMPARE_OP", "TO_BOOL", "EXTENDED_ARG")
"""Since Python 3.13 a comparison, or else `TO_BOOL`, asks for the truth value. Before, the branch did."""
_UNCONDITIONAL = ("JUMP_FORWARD", "JUMP_BACKWARD")
_LEAVING = ("RETURN", "YIELD")


def answer_that_raises(frame: FrameType) -> bool | None:
    """For a frame that is testing a condition: the value that can only lead to a `raise`, as in an `assert`."""
    code = list(dis.get_instructions(frame.f_code))
    places = {instruction.offset: place for place, instruction in enumerate(code)}
    place = max(place for offset, place in places.items() if offset <= frame.f_lasti)
    while code[place].opname in _BEFORE_A_BRANCH:
        place += 1
    branch = code[place]
    if not (branch.opname.startswith("POP_JUMP") and branch.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_on = branch.opname.endswith("TRUE")
    paths = {not jumps_on: place + 1, jumps_on: places[branch.argval]}
    return next((answer for answer, start in paths.items() if _always_raises(code, places, start)), None)


def _always_raises(code: list[dis.Instruction], places: dict[int, int], start: int) -> bool:
    """Follows every jump, since versions of Python lay out the same statement in different ways."""
    pending, seen = [start], set()
    while pending:
        place = pending.pop()
        name = code[place].opname
        if name.startswith(_LEAVING):
            return False
        if place in seen or name in ("RAISE_VARARGS", "RERAISE"):
            continue
        seen.add(place)
        if code[place].opcode in dis.hasjrel:
            pending.append(places[code[place].argval])
        if not name.startswith(_UNCONDITIONAL):
            pending.append(place + 1)
    return True


def is_caching(frame: FrameType) -> bool:
    """Whether `frame` is storing under a key, or can call a function that `functools` caches."""
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR":
        return True
    scopes = (frame.f_globals, *map(vars, type(frame.f_locals.get("self")).__mro__))
    named = (scope.get(name) for name in frame.f_code.co_names for scope in scopes)
    return any(hasattr(type(getattr(value, "__func__", value)), "cache_info") for value in named)
