"""The steps that programs are made of, a file for each family. Each means what the torch op of its name means."""

from fxquant.program.formulas import Activation as Activation
from fxquant.steps.bags import *  # noqa: F403
from fxquant.steps.convs import *  # noqa: F403
from fxquant.steps.functions import *  # noqa: F403
from fxquant.steps.generation import *  # noqa: F403
from fxquant.steps.indexed_pools import *  # noqa: F403
from fxquant.steps.layers import *  # noqa: F403
from fxquant.steps.moves import *  # noqa: F403
from fxquant.steps.norms import *  # noqa: F403
from fxquant.steps.pointwise import *  # noqa: F403
from fxquant.steps.pools import *  # noqa: F403
from fxquant.steps.products import *  # noqa: F403
from fxquant.steps.recurrent import *  # noqa: F403
from fxquant.steps.resizing import *  # noqa: F403
from fxquant.steps.sampling import *  # noqa: F403
from fxquant.steps.stacked import *  # noqa: F403
from fxquant.steps.transformer import *  # noqa: F403
from fxquant.steps.views import *  # noqa: F403
from fxquant.steps.weighted import *  # noqa: F403
from fxquant.steps.weights import Weight as Weight
