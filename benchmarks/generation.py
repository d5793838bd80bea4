"""`quantize_dynamic(model).generate(...)` against CTranslate2's int8: speed, perplexity, start-up and memory.

python -m benchmarks.generation DATA_FOLDER [--models smollm2 t5 ...] [--rounds 7] [--serving]

It needs the extra `libraries`, and the program espeak-ng.
"""

import argparse
import functools
import multiprocessing
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ctranslate2
import torch
import transformers
from tabulate import tabulate

import fxquant
from benchmarks import machine, timing
from benchmarks.jobs import reviews, speech
from fxquant.debug.parts import stored_bytes

PROMPT, REPLY = 128, 64
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "flan-t5": ("google/flan-t5-base", "AutoModelForSeq2SeqLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}
COLUMNS = (
    "model",
    "weights",
    "MiB",
    "prefill ms",
    "vs CT2",
    "tokens/s",
    "vs CT2",
    "reply vs CT2",
    "bandwidth",
)
INT4 = {"": fxquant.get_default_qconfig(mode="weight_only", weight_bits=4)}
Reply = Callable[[int], object]
"""Generates that many tokens."""


def load(name: str, **options: Any) -> Any:
    return getattr(transformers, MODELS[name][1]).from_pretrained(MODELS[name][0], **options)


def text_ids(name: str, data: Path) -> torch.Tensor:
    text = " ".join(reviews(data, 200))
    return transformers.AutoTokenizer.from_pretrained(MODELS[name][0])(text, return_tensors="pt").input_ids


def inputs_of(name: str, data: Path) -> dict[str, Any]:
    if not MODELS[name][1].endswith("SpeechSeq2Seq"):
        return {
            "input_ids": (ids := text_ids(name, data)[:, :PROMPT]),
            "attention_mask": torch.ones_like(ids),
        }
    extract = transformers.AutoFeatureExtractor.from_pretrained(MODELS[name][0])
    return {**extract(speech(data, 1), sampling_rate=16000, return_tensors="pt"), "language": "en"}


def ours(model: Any, inputs: dict[str, Any]) -> Reply:
    """No token ends the reply. `min_new_tokens` would add two passes over the vocabulary to each step."""
    end = model.config.vocab_size - 1
    generate = functools.partial(model.generate, **inputs, do_sample=False, eos_token_id=end)
    return lambda n: generate(max_new_tokens=n)


def theirs(name: str, inputs: dict[str, Any]) -> Reply:
    """Greedy like ours, and kept from stopping early."""
    tokenizer, kind = transformers.AutoTokenizer.from_pretrained(MODELS[name][0]), MODELS[name][1]
    engines = {"CausalLM": ctranslate2.Generator, "Seq2SeqLM": ctranslate2.Translator}
    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(MODELS[name][0])
        engine = engines.get(kind.removeprefix("AutoModelFor"), ctranslate2.models.Whisper)(
            converter.convert(folder, quantization="int8", force=True),
            compute_type="int8_float32",
            intra_threads=torch.get_num_threads(),
        )
    if "input_features" in inputs:
        start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        call = ctranslate2.StorageView.from_array(inputs["input_features"].numpy()), [start]
        options = {"beam_size": 1, "suppress_tokens": [-1, tokenizer.eos_token_id]}
        # It generates half of `max_length` at most.
        return lambda n: _counted(
            engine.generate(*call, max_length=max(2 * n, n + 4), **options)[0].sequences[0], n
        )
    tokens = [tokenizer.convert_ids_to_tokens(inputs["input_ids"][0].tolist())]
    if kind.endswith("CausalLM"):
        generate = functools.partial(engine.generate_batch, tokens, include_prompt_in_result=False)
        return lambda n: _counted(generate(min_length=n, max_length=n)[0].sequences[0], n)
    translate = functools.partial(engine.translate_batch, tokens, beam_size=1)
    return lambda n: _counted(translate(min_decoding_length=n, max_decoding_length=n)[0].hypotheses[0], n)


def _counted(tokens: list[str], wanted: int) -> None:
    assert abs(len(tokens) - wanted) <= 1, (len(tokens), wanted)


def bytes_per_second() -> float:
    """Of a sum over far more memory than the caches hold."""
    block = torch.ones(2**27)
    return block.nbytes / min(timing.seconds(block.sum) for _ in range(9))


def perplexity(model: Any, ids: torch.Tensor) -> float:
    windows = ids[0, : 8 * 256].view(8, 1, 256)
    return float(torch.stack([model(x, labels=x).loss.float() for x in windows]).mean().exp())


def measure(name: str, data: Path, rounds: int) -> list[list[Any]]:
    model, inputs = load(name), inputs_of(name, data)
    models = {"int8": fxquant.quantize_dynamic(model)}
    if not model.config.is_encoder_decoder:
        models["int4"] = fxquant.quantize_dynamic(model, INT4)
    replies = {"CT2": theirs(name, inputs)} | {key: ours(each, inputs) for key, each in models.items()}
    for reply in replies.values():
        reply(REPLY)
    calls = {f"{key} {n}": functools.partial(reply, n) for key, reply in replies.items() for n in (1, REPLY)}
    times, bandwidth, rows = timing.interleaved(calls, rounds), bytes_per_second(), []
    first, whole = ({key: times[f"{key} {n}"] for key in replies} for n in (1, REPLY))
    token = {key: (whole[key] - first[key]) / (REPLY - 1) for key in replies}
    for key, each in models.items():
        size, is_decoder = stored_bytes(each), not model.config.is_encoder_decoder
        ratios = [f"{times['CT2'] / times[key]:.2f}x" for times in (first, token, whole)]
        rows.append([name, key, f"{size / 2**20:.0f}", f"{1000 * first[key]:.0f}", ratios[0]])
        rows[-1] += [f"{1 / token[key]:.1f}", *ratios[1:], "", ""]
        if is_decoder:
            ids = text_ids(name, data)
            ratio = perplexity(each, ids) / perplexity(load(name, dtype=torch.float32), ids)
            rows[-1][-2:] = (
                f"{size / token[key] / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
                f"{ratio:.3f}",
            )
    return rows


def first_reply(name: str, inputs: dict[str, Any], path: Path) -> float:
    """Seconds to make a model from the file, or else to quantize one for the file; and for its first reply."""
    config, maker = (
        transformers.AutoConfig.from_pretrained(MODELS[name][0]),
        getattr(transformers, MODELS[name][1]),
    )
    with torch.device("meta"):
        model = maker.from_config(config)
    model = model if path.exists() else load(name)
    start = time.perf_counter()
    model = fxquant.load(path, into=model) if path.exists() else fxquant.quantize_dynamic(model)
    ours(model, inputs)(REPLY)
    seconds = time.perf_counter() - start
    fxquant.save(model, path)
    return seconds


def serving(name: str, data: Path) -> None:
    """Start-up, each time in a new process; then memory over replies to prompts of 4 to 400 tokens."""
    inputs, ids, rng = inputs_of(name, data), text_ids(name, data), random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for source in ("the float model", "a saved file"):
            seconds = pool.submit(first_reply, name, inputs, path := Path(folder, "model.fxq")).result()
            print(f"From {source} to the first reply: {seconds:.1f} s", flush=True)
        model = fxquant.load(path, into=load(name))
    for count in range(1, 1001):
        ours(model, {"input_ids": ids[:, : rng.randint(4, 400)]})(rng.randint(1, 12))
        if count % 100 == 0:
            print(f"After {count} replies: {machine.resident_megabytes():.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_dev.tsv")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serving", action="store_true", help="start-up and memory, for the first model")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    if options.serving:
        return serving(options.models[0], options.data)
    for name in options.models:
        with torch.no_grad():
            rows += measure(name, options.data, options.rounds)
        print(*rows[-1], sep="  ", flush=True)
    print(
        machine.describe(),
        tabulate(rows, (*COLUMNS, "perplexity"), "github", disable_numparse=True),
        sep="\n",
    )


if __name__ == "__main__":
    main()
