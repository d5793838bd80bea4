"""Reads pictures as people have them."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fxquant.cli.console import require, say
from fxquant.core.errors import ConfigError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif"),
)
_TIFF_SAMPLE_FORMAT = 339
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def open_picture(path: Path) -> Any:
    """Upright and in 8-bit RGB, as a viewer shows it. A damaged one is named, and gives None."""
    image, operations = require("PIL.Image", "pillow"), require("PIL.ImageOps", "pillow")
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        with image.open(path) as opened:
            picture = operations.exif_transpose(opened)
            is_unsigned = getattr(opened, "tag_v2", {}).get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1
        if picture.mode == "F" or picture.mode.startswith("I"):
            values = np.asarray(picture)
            # Pillow holds all 32-bit integers as signed.
            values = values.view(np.uint32) if values.dtype == np.int32 and is_unsigned else values
            picture = image.fromarray(_eight_bits(values))
        if picture.has_transparency_data:
            picture = image.alpha_composite(image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except Exception as error:  # decoders fail in many ways
        cause = "it is not a picture that Pillow can read" if "identify" in str(error) else error
        say(f"skipped {path}: {cause}")
        return None


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Pillow's own conversion would clip all but the darkest values to white.

    A file's type says little of its range: 32-bit integers mostly hold 8 or 16 bits, and cameras put 12 in 16.
    So white is the first usual level that holds the values. Others are stretched, as a viewer does.
    """
    whites = (1, 255) if values.dtype.kind == "f" else (255, 4095, 65535)
    finite = values[np.isfinite(values)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    black, white = min(least, 0), next((float(white) for white in whites if most <= white), most)
    if black < 0 or white not in whites:
        warnings.warn(
            "pictures of no usual range are stretched from black to white, each by itself", stacklevel=1
        )
        white = max(most, 0)
    scaled = (values.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def plain_transform(module: nn.Module | None, options: Namespace) -> Callable[[Any], torch.Tensor]:
    """For a model that brings no preprocessing: crop to a square, resize and normalise."""
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None) if module else None
    is_grey = first is not None and first.in_channels == 1
    size = options.image_size or 224
    mean = options.mean or ((0.0,) if is_grey else _IMAGENET_MEAN)
    std = options.std or ((1.0,) if is_grey else _IMAGENET_STD)
    if not {len(mean), len(std)} <= {1, 1 if is_grey else 3}:
        raise ConfigError("--mean and --std take one number, or one per channel.")
    if None in (options.image_size, options.mean, options.std):
        say(
            f"the model names no preprocessing, so pictures become {size} x {size} {'grey' if is_grey else 'RGB'} "
            f"in 0..1, less {list(mean)}, over {list(std)}. Set --image-size, --mean and --std, or --preprocess."
        )

    def transform(picture: Any) -> torch.Tensor:
        square = require("PIL.ImageOps", "pillow").fit(
            picture.convert("L" if is_grey else "RGB"), (size, size)
        )
        pixels = torch.from_numpy(np.array(square)).reshape(size, size, -1) / 255
        return ((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1).contiguous()

    return transform
