"""The shapes of a program's values, and what steps' shape rules have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from fxquant.program.formats import Constants
from fxquant.program.program import Program, Step
from fxquant.program.sizes import Shape, Shapes


def infer(program: Program, constants: Constants, input_shapes: Sequence[Sequence[int]]) -> dict[str, Shape]:
    """The shape of every value. Raises `InputError` if a step cannot take what it is given."""
    shapes = {name: tuple(shape) for name, shape in zip(program.inputs, input_shapes, strict=True)}
    for step in program.steps:
        shapes.update(output_shapes(step, program, constants, shapes))
    return shapes


def output_shapes(
    step: Step, program: Program, constants: Constants, shapes: Shapes
) -> list[tuple[str, Shape]]:
    outputs = step.one_per_output(step.output_shape(shapes))
    for name, shape in outputs:
        quant = program.formats.get(name)
        if quant is not None and quant.gain is not None:
            expect_channels(step, shape, quant.axis, constants[quant.gain].shape[0])
    step.check_channels(outputs[0][1], constants)
    return outputs


def normal_axis(step: Step, axis: int, shape: Shape) -> int:
    """`axis` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise step.misfit(f"a tensor of shape {shape} has no axis {axis}")
    return axis % len(shape)


@dataclass(frozen=True)
class Window:
    """A pool's."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    @property
    def ends(self) -> tuple[int, ...]:
        """The padding after each axis with which rounding down gives torch's windows.

        With padding p, stride s and a window that spans d elements, torch's `ceil_mode` makes
        `(n + 2p + s - 1 - d) // s + 1` windows, less any that would start past the input: at most
        `(n + p - 1) // s + 1`. Rounding down, with padding p before and e after, makes `(n + p + e - d) // s + 1`.
        That is the first count for e = p + s - 1 and the second for e = d - 1, so the lesser e is right for every n.
        """
        if not self.ceil_mode:
            return self.padding
        axes = zip(self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple(min(p + s - 1, d * (k - 1)) for k, s, p, d in axes)


def window_count(padded_length: int, kernel: int, stride: int, dilation: int) -> int:
    return (padded_length - dilation * (kernel - 1) - 1) // stride + 1


def broadcast(step: Step, first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    pairs = zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True)
    lengths = []
    for a, b in pairs:
        # A fixed 1 gives way unasked: a free length that is 1 on the example would compare equal to it.
        if type(a) is int and a == 1:
            lengths.append(b)
        elif (type(b) is int and b == 1) or a == b or b == 1:
            lengths.append(a)
        elif a == 1:
            lengths.append(b)
        else:
            raise step.misfit(f"shapes {first} and {second} do not broadcast")
    return tuple(lengths)


def expect_channels(step: Step, shape: Shape, axis: int, channels: int) -> None:
    if not -len(shape) <= axis < len(shape) or shape[axis] != channels:
        raise step.misfit(f"expected {channels} channels on axis {axis}, but the shape is {shape}")


def image_shape(step: Step, shapes: Shapes, rank: int) -> Shape:
    """The first input's shape: channels and `rank` non-empty spatial axes, with or without a batch."""
    shape = shapes[step.inputs[0]]
    if len(shape) not in (rank + 1, rank + 2):
        raise step.misfit(f"expected {rank + 2} dimensions ({rank + 1} unbatched), but the shape is {shape}")
    if 0 in shape[-rank:]:
        raise step.misfit(f"an input of shape {shape} has an empty spatial axis")
    return shape


def with_lengths(step: Step, shape: Shape, lengths: Sequence[int]) -> Shape:
    """`shape` with new trailing lengths."""
    for length in lengths:
        if length < 1:
            raise step.misfit(f"an input of shape {shape} is too small: its output would be {tuple(lengths)}")
    return (*shape[: len(shape) - len(lengths)], *lengths)
