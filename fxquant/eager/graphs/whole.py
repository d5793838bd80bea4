"""A model that keeps its class as one graph, for files that can hold no code."""

from torch import nn

from fxquant.capture import capture
from fxquant.capture.batches import Arguments
from fxquant.capture.structure import cloned
from fxquant.core.errors import ConfigError
from fxquant.eager.graphs.fusing import fuse
from fxquant.eager.graphs.gate import without_graphs
from fxquant.eager.graphs.reach import Reach
from fxquant.eager.graphs.stand_in import StandIn
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import Quantizer
from fxquant.graph.model import Model
from fxquant.nn.rounding import uncalibrated_error


def whole_graph(model: nn.Module, example: Arguments) -> Model:
    """For calls of the example's form, in float32, on the layers' own integers and grids.

    Unlike a gate's graph, it may be of any size, and holds in float the weights that no step of it can take.
    """
    for path, part in model.named_modules():
        if isinstance(part, Quantizer) and not isinstance(part, Int8Layer):
            raise ConfigError(
                f"This {type(model).__name__} is prepared, and not converted. Call convert first."
            )
        if isinstance(part, Int8Layer) and part.description.mode == "static" and not part.description.input:
            raise uncalibrated_error(part.name)
        if part.training and not isinstance(part, Quantizer):
            raise ConfigError(f"{path or 'The model'} is in train mode, which files lack. Call model.eval().")
    stand_in = StandIn(model, Reach(model), is_fast_path=False)
    with without_graphs(), stand_in.uncopied():
        return fuse(capture(stand_in.model, *cloned(example)), stand_in, "auto", has_cache=False)
