"""What differs between the files for each runtime. All of them are standard ONNX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """The defaults give the file for no runtime in particular."""

    tuned: bool = False
    """Speed may cost a little precision: a dynamic layer's zero point is then the same for all its rows."""
    rounds_sums: bool = False
    """A conv runs in integers only if a Q node follows it directly. A matrix product always does."""
    symmetric: bool = False
    """Integers are int8 with zero point 0, only Q and DQ nodes touch them, and biases are float."""
    guards_openvino: bool = True
    """Whether to add the nodes that keep OpenVINO from misreading sizes and per-channel constants."""


DIALECTS = {
    None: Dialect(),
    "onnxruntime": Dialect(tuned=True, rounds_sums=True, guards_openvino=False),
    "openvino": Dialect(tuned=True),
    "tensorrt": Dialect(tuned=True, symmetric=True, guards_openvino=False),
}
