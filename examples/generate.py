"""Chat with a language model in int8.

    python examples/generate.py "Why is the sky blue?" [--model NAME] [--file chat.fxq]

The weights are downloaded from Hugging Face. The first reply also captures the model's blocks. With `--file`, the
result is saved there, and later runs start from it in a few seconds.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TextStreamer

import fxquant


def int8_model(name: str, file: Path | None) -> torch.nn.Module:
    if file is None or not file.exists():
        return fxquant.quantize_dynamic(AutoModelForCausalLM.from_pretrained(name), inplace=True)
    with torch.device("meta"):  # no float weights are loaded
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    empty.generation_config = GenerationConfig.from_pretrained(name)
    return fxquant.load(file, into=empty)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name")
    parser.add_argument("--file", type=Path, help="where the int8 model is kept between runs")
    options = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(options.model), int8_model(options.model, options.file)
    chat = [{"role": "user", "content": options.question}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    start = time.perf_counter()
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = model.generate(**inputs, max_new_tokens=128, streamer=streamer)
    print(f"\n{tokens.shape[1] - inputs['input_ids'].shape[1]} tokens in {time.perf_counter() - start:.1f} s")
    if options.file and not options.file.exists():
        fxquant.save(model, options.file)


if __name__ == "__main__":
    main()
