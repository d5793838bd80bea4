"""Which ops stored state may take for granted."""

from fxquant.graph.registry import Op

_FIRST_RELEASE = """
activation adaptive_avg_pool adaptive_max_pool add addcmul attention avg_pool batch_norm cat conv conv_transpose copy
div einsum embedding expand flatten group_norm identity index interpolate layer_norm linear masked_fill matmul max
max_pool mean mul narrow norm pad permute prelu reshape select slice softmax split stack sub sum tensordot transpose
unflatten unsqueeze upsample
"""
_NAMES = frozenset(_FIRST_RELEASE.split())


def is_built_in(op: Op) -> bool:
    return type(op).__module__.startswith("fxquant.")


def is_addition(op: Op) -> bool:
    """Whether version 0.1 lacked `op`, so that state has to say whether it covers a call of it.

    The list never grows. A kernel for calls that an op above refuses is a new op, with a name of its own.
    """
    return not (is_built_in(op) and op.name in _NAMES)
