"""How much a convolution pads so that its output has ceil(size / stride) elements."""

SAME_RULES = ("same", "same_minimal")


def same_padding_needs_size(kernel: int, dilation: int, stride: int, rule: str) -> bool:
    """Whether `same_padding` looks at its `size`."""
    return rule == "same_minimal" and stride > 1 and dilation * (kernel - 1) > 0


def same_padding(kernel: int, dilation: int, stride: int, size: int, rule: str) -> tuple[int, int]:
    """The padding before and after one axis, under one of `SAME_RULES`.

    `size` may be an fx Proxy or a SymInt, so it meets only arithmetic, never a comparison.
    """
    total = dilation * (kernel - 1)
    if same_padding_needs_size(kernel, dilation, stride, rule):
        may_be_negative = total < stride - 1
        total = total - (size - 1) % stride
        if may_be_negative:
            # max(0, total): total lies in (-stride, stride), so the factor is 0 below zero and else 1.
            total = total * ((total + stride) // stride)
    before = total // 2
    return before, total - before
