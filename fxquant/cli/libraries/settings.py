"""The arguments that a library's model is built with."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fxquant.cli.console import say
from fxquant.core.errors import ConfigError


def is_pretrained(options: Namespace) -> bool:
    return options.weights is None and not options.random_weights


def picture_settings(options: Namespace, size: str) -> dict[str, Any]:
    """Those of --image-size, --mean and --std that were given. `size` is the library's name for the first."""
    if not {len(values) for values in (options.mean, options.std) if values} <= {1, 3}:
        raise ConfigError("--mean and --std take one number, or one per channel.")
    given = {size: options.image_size, "mean": options.mean, "std": options.std}
    return {key: value for key, value in given.items() if value is not None}


def say_inferred(settings: Mapping[str, Any], options: Namespace) -> None:
    if inferred := [
        f"{key}={value}" for key, value in settings.items() if key not in dict(options.model_arg)
    ]:
        say(f"to fit {options.weights}, the model is built with {', '.join(inferred)}")
