"""The whole API under the module name that torch.ao's programs import from."""

import fxquant
from fxquant import *  # noqa: F403

__all__ = fxquant.__all__
