"""Reads a folder of pictures as people have them."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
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
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture_files(folder: Path) -> Iterator[Path]:
    """At any depth, through links too. Hidden files, such as macOS's `._photo.jpg`, are left out."""
    visited = set()
    for where, folders, names in os.walk(folder, onerror=_note_unreadable, followlinks=True):
        if (real := os.path.realpath(where)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(SUFFIXES):
                yield Path(where, name)


def _note_unreadable(error: OSError) -> None:
    say(f"skipped {error.filename}: {error.strerror}")


def open_picture(path: Path) -> Any:
    """Upright and in 8-bit RGB, as a viewer shows it. A damaged one is named, and gives None."""
    image, operations = require("PIL.Image", "pillow"), require("PIL.ImageOps", "pillow")
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        with image.open(path) as opened:
            picture = operations.exif_transpose(opened)
        if picture.mode == "F" or picture.mode.startswith("I"):
            # Pillow's own conversion would clip all but the darkest values to white.
            values = np.asarray(picture, np.float32)
            white = 65535 if picture.mode != "F" else 1 if values.max() <= 1 else max(values.max(), 255)
            picture = image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
        if picture.has_transparency_data:
            picture = image.alpha_composite(image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except Exception as error:  # decoders fail in many ways
        cause = "it is not a picture that Pillow can read" if "identify" in str(error) else error
        say(f"skipped {path}: {cause}")
        return None


def plain_transform(module: nn.Module | None, options: Namespace) -> Callable[[Any], torch.Tensor]:
    """For a model that brings no preprocessing: crop to a square, resize and normalise."""
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None) if module else None
    is_grey = first is not None and first.in_channels == 1
    size = options.image_size or 224
    mean = options.mean or ((0.0,) if is_grey else _IMAGENET_MEAN)
    std = options.std or ((1.0,) if is_grey else _IMAGENET_STD)
    if not {len(mean), len(std)} <= {1, 1 if is_grey else 3} or not all(value > 0 for value in std):
        raise ConfigError("--mean and --std take one number, or one per channel, and --std must be positive.")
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
