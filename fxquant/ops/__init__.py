"""One file per op family: its spellings, how it meets int8, and its kernel step. Importing registers them."""

from fxquant.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    conv,
    embedding,
    indexing,
    linear,
    norms,
    padding,
    pooling,
    products,
    resizing,
    views,
)
