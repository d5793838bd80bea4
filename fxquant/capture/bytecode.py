"""What the model's code is about to do with a proxy's answer, as far as its running frame shows."""

import dis
from types import FrameType

_PREFIXES = ("TO_BOOL", "EXTENDED_ARG")
_LEAVING = ("JUMP", "RETURN", "FOR_ITER", "YIELD")


def _instructions(frame: FrameType, start: int) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(frame.f_code) if i.offset >= start and i.opname not in _PREFIXES]


def answer_that_raises(frame: FrameType) -> bool | None:
    """For a frame that is testing a condition: the value that leads straight to a `raise`, as in an `assert`."""
    jump, *following = _instructions(frame, frame.f_lasti)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_on = jump.opname.endswith("TRUE")
    for answer, path in ((not jumps_on, following), (jumps_on, _instructions(frame, jump.argval))):
        end = next((i.opname for i in path if any(word in i.opname for word in ("RAISE", *_LEAVING))), None)
        if end == "RAISE_VARARGS":
            return answer
    return None


def is_caching(frame: FrameType) -> bool:
    """Whether `frame` is storing under a key, or can call a function that `functools` caches."""
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR":
        return True
    scopes = (frame.f_globals, *map(vars, type(frame.f_locals.get("self")).__mro__))
    named = (scope.get(name) for name in frame.f_code.co_names for scope in scopes)
    return any(hasattr(type(getattr(value, "__func__", value)), "cache_info") for value in named)
