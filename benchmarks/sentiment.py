"""How often int8 DistilBERT gives float's answer on SST-2, in padded batches with attention masks.

python -m benchmarks.sentiment DATA_FOLDER
"""

import argparse
from pathlib import Path

import torch

import fxquant
from benchmarks.samples import SENTIMENT_MODEL

BATCH = 16


def main() -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_dev.tsv")
    lines = [
        row.split("\t")[0] for row in (parser.parse_args().data / "sst2_dev.tsv").read_text().splitlines()
    ]
    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT_MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT_MODEL)

    def batches(texts: list[str]) -> list:
        starts = range(0, len(texts), BATCH)
        return [tokenizer(texts[i : i + BATCH], padding=True, return_tensors="pt") for i in starts]

    quantized = fxquant.quantize(model, batches(lines[::8]), progress=False)
    evaluation = batches(sorted((line for number, line in enumerate(lines) if number % 8), key=len))
    with torch.no_grad():
        want, got = (torch.cat([each(**batch).logits for batch in evaluation]) for each in (model, quantized))
    agreeing = int((want.argmax(1) == got.argmax(1)).sum())
    print(f"{agreeing} of {len(want)} sentences agree ({agreeing / len(want):.2%})")
    print(f"SQNR of the logits: {20 * torch.log10(want.norm() / (want - got).norm()):.1f} dB")


if __name__ == "__main__":
    main()
