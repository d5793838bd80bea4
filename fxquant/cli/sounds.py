"""Reads recordings as people have them."""

from pathlib import Path

import numpy as np

from fxquant.cli.console import require, say

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif", ".au", ".caf", ".oga", ".m4a")
SECONDS = 30
_LEAST_SECONDS = 0.1
"""Feature extractors and the convs after them need a few windows of 25 ms."""


def open_sound(path: Path, rate: int) -> np.ndarray | None:
    """Its start, in mono at `rate`. One that is damaged or too short is named, and gives None."""
    soundfile, soxr = require("soundfile"), require("soxr")
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        with soundfile.SoundFile(path) as file:
            own_rate, wave = file.samplerate, file.read(SECONDS * file.samplerate, "float32", always_2d=True)
        if len(wave) < _LEAST_SECONDS * own_rate:
            raise OSError(f"it is shorter than {_LEAST_SECONDS} s")
    except (OSError, soundfile.SoundFileError) as error:
        say(f"skipped {path}: {getattr(error, 'error_string', error)}")
        return None
    return soxr.resample(wave.mean(1), own_rate, rate)
