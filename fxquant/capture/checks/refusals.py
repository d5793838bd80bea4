"""Says why a model could not be captured, and what to do about it."""

from collections.abc import Sequence

from torch import nn

from fxquant.capture.checks.oracle import Mismatch, Oracle
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.exporting import is_data_dependent
from fxquant.core.user_code import line_of

_AROUND = (
    "move that code into a submodule and name it in PrepareCustomConfig.set_non_traceable_module_names, or "
    "quantize the submodules on either side of it separately."
)


def refusal(
    model: nn.Module, failures: Sequence[Exception], frontend: str, oracle: Oracle | None
) -> CaptureError:
    """`failures` are those of each attempt, in order."""
    name, error = type(model).__name__, failures[-1]
    if is_data_dependent(error):
        return CaptureError(
            f"{name} cannot be captured: its code{line_of(error)} depends on the values in a tensor, so no "
            f"single graph is right for every input. Choose with torch.where instead, {_AROUND}"
        )
    if isinstance(error, Mismatch) and oracle is not None and oracle.changed:
        return CaptureError(
            f"{name} cannot be captured: forward assigns to {oracle.changed[0]}, and later calls depend on it. "
            "Pass that state as an argument and return it, or keep it in a buffer that is updated with copy_()."
        )
    if isinstance(error, Mismatch):
        return CaptureError(
            f"{name} cannot be captured: {error}. Its code may read random numbers or other state from outside "
            f"torch, or act differently when traced. Pass such values as inputs, {_AROUND}"
        )
    if "onstraints violated" in str(error) or "dynamic_shapes" in str(error):
        return CaptureError(
            f"{name} cannot be captured with these dynamic_shapes. Correct them, or leave them out to keep "
            f"free every size that the model allows. torch.export says: {error}"
        )
    # An error of ours from export names no line, but the one from symbolic tracing before it does.
    located = next((failure for failure in reversed(failures) if line_of(failure)), error)
    causes = "; and ".join(dict.fromkeys(_first_sentence(failure) for failure in (located, error)))
    if frontend == "symbolic":
        remedy = 'Pass frontend="auto", or rewrite that code with tensor ops.'
    elif oracle is None:
        remedy = "Give example inputs where the call takes them, or rewrite that code with tensor ops."
    else:
        remedy = f"Rewrite that code with tensor ops, {_AROUND}"
    return CaptureError(f"{name} cannot be traced{line_of(located)}: {causes}. {remedy}")


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
