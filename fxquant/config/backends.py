"""torch.ao's backend configs. A stock one lists what an engine can run, and fxquant's kernels replace it."""

import sys
from collections.abc import Mapping
from typing import Any

from fxquant.core.errors import ConfigError
from fxquant.observers.kinds import is_a


def check_backend_config(backend_config: Any) -> None:
    """Accept None and the unedited stock configs, as objects or dicts. Any other says something we'd lose."""
    if backend_config is None:
        return
    given = backend_config.to_dict() if is_a(backend_config, "BackendConfig") else backend_config
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"backend_config is a {type(given).__name__}, not one of torch.ao's BackendConfigs. Leave it out; "
            "to choose kernels, pass backend='native' or 'portable' to convert_fx."
        )
    # Whoever holds a stock config has loaded the module that makes it, so nothing is imported here.
    name = given.get("name")
    module = sys.modules.get(f"torch.ao.quantization.backend_config.{name}")
    make_stock = getattr(module, f"get_{name}_backend_config", None)
    if make_stock is None or _comparable(make_stock().to_dict()) != _comparable(given):
        raise ConfigError(
            f"The backend_config {name!r} is custom or edited, and its patterns describe kernels that fxquant "
            "does not run. Leave it out: choose layers with the qconfig_mapping, and add ops with register_op."
        )


def _comparable(value: Any) -> Any:
    """The stock configs hold closures, which are new each time. Those compare by name."""
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return (value.__module__, value.__qualname__) if "<" in getattr(value, "__qualname__", "") else value
