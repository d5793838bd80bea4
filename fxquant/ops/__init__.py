"""One file per op family: spellings, how it meets int8, kernel step and samples. Importing registers them."""

from fxquant.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    bags,
    conv,
    einsum,
    embedding,
    generation,
    indexed_pooling,
    indexing,
    linear,
    norms,
    padding,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    stacked,
    views,
)
