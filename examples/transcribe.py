"""Transcribe speech with Whisper in int8, through transformers' own pipeline.

    python examples/transcribe.py speech.wav [more.wav ...] [--model openai/whisper-base]

The weights are downloaded from Hugging Face. The first file also captures the model's blocks.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import pipeline

import fxquant


def read_mono(path: Path, rate: int) -> np.ndarray:
    own_rate, samples = wavfile.read(path)
    wave = samples.reshape(len(samples), -1).mean(1)
    wave = resample_poly(wave - wave.mean(), rate, own_rate)
    return (wave / max(np.abs(wave).max(), 1e-9)).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+", help="WAV files")
    parser.add_argument("--model", default="openai/whisper-tiny", help="default: %(default)s")
    options = parser.parse_args()

    transcribe = pipeline("automatic-speech-recognition", options.model, device="cpu")
    fxquant.quantize_dynamic(transcribe.model, inplace=True)
    for path in options.files:
        wave, start = read_mono(path, transcribe.feature_extractor.sampling_rate), time.perf_counter()
        text = transcribe(wave, return_timestamps=True)["text"]  # timestamps allow more than 30 seconds
        print(f"{path} ({time.perf_counter() - start:.1f} s):{text}")


if __name__ == "__main__":
    main()
