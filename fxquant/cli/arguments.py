"""The commands' options and their help."""

import argparse
import ast
import codecs
import contextlib
import difflib
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from fxquant import __version__
from fxquant.cli.text_rows import NO_DELIMITER
from fxquant.config.qconfig import MODES
from fxquant.debug.dump import SUFFIXES
from fxquant.debug.tables import printable
from fxquant.program.onnx.dialects import DIALECTS

_MODELS = """\
a float model is one of:
  package.module:build, file.py:build   a callable that returns the model, or (model, preprocess)
  timm:NAME, torchvision:NAME, hf:NAME  a pretrained model; hf: also takes a folder
  NAME                                  timm's, else torchvision's, else Hugging Face's

data is one of:
  a folder of pictures, or of recordings for a speech model, searched at any depth
  a text file: .txt with a sample on each line, a column of .csv or .tsv, or a field of .json or .jsonl
  a tensor file: .npy, .npz, .safetensors or .pt, with samples along the first axis
"""
_EXAMPLES = {
    "quantize": """\
  fxquant quantize timm:resnet18.a1_in1k --data photos/ -o resnet18.fxq --report resnet18.html
  fxquant quantize hf:distilbert/distilbert-base-uncased --data sentences.txt -o bert.fxq
  fxquant quantize hf:HuggingFaceTB/SmolLM2-135M-Instruct -o chat.fxq
  fxquant quantize hf:openai/whisper-tiny --data recordings/ --min-sqnr 20 -o whisper.fxq
  fxquant quantize nets.py:build --weights best.pt --data inputs.npy --config int8.json -o net.fxq""",
    "inspect": """\
  fxquant inspect resnet18.fxq --graph graph.svg
  fxquant inspect resnet18.fxq --float timm:resnet18.a1_in1k --data photos/ --report report.html
  fxquant inspect nets.py:build --shape 1x3x64x64""",
    "bench": """\
  fxquant bench resnet18.fxq --float timm:resnet18.a1_in1k --threads 4
  fxquant bench torchvision:mobilenet_v2 --random-weights --batch-size 8""",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fxquant: error: {printable(message)}. See '{self.prog} --help'.\n")


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command."""
    parser = _Parser(prog="fxquant", description="Turn a float PyTorch model into a fast int8 one.")
    parser.add_argument("--version", action="version", version=f"fxquant {__version__}")
    commands: Any = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    return parser, {"quantize": _quantize(commands), "inspect": _inspect(commands), "bench": _bench(commands)}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser, parsers = build_parsers()
    given = list(sys.argv[1:] if arguments is None else arguments)
    options, unknown = parser.parse_known_args(given or ["--help"])
    if unknown:
        command = parsers[options.command]
        near = difflib.get_close_matches(unknown[0], re.findall(r"--[a-z-]+", command.format_help()), 1)
        command.error(f"unknown argument {unknown[0]}" + (f" (did you mean {near[0]}?)" if near else ""))
    return options


def _command(commands: Any, name: str, purpose: str, model: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=purpose,
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        usage=f"fxquant {name} MODEL{' [--data PATH] -o FILE' * (name == 'quantize')} [options]",
        prog=f"fxquant {name}",
        epilog=f"{_MODELS}\nexamples:\n{_EXAMPLES[name]}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help=model)
    return parser


def _quantize(commands: Any) -> argparse.ArgumentParser:
    parser = _command(commands, "quantize", "calibrate, convert, check and save a model", "a float model")
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the saved model, such as net.fxq")
    add("--report", type=Path, metavar="FILE", help="also write an HTML report")
    add("--onnx", type=Path, metavar="FILE", help="also export to ONNX")
    runtimes = tuple(filter(None, DIALECTS))
    add("--runtime", choices=runtimes, help="write the ONNX file in the form that is fast there")
    _add_config(parser)
    add("--recipe", choices=("default", "accurate"), default="default", help="accurate takes longer")
    purpose = "check on this (default: what calibration leaves over)"
    add("--eval-data", type=Path, metavar="PATH", help=purpose)
    add("--eval-samples", type=_count, default=32, metavar="N", help="check on N samples (default: 32)")
    add("--no-check", action="store_true", help="don't measure the error and the speed")
    _add_least_sqnr(parser)
    parser.set_defaults(shape=None)
    _add_shared(parser, samples=128, batch_size=8)
    return parser


def _inspect(commands: Any) -> argparse.ArgumentParser:
    model = "a saved model; or a float model, to see what would be quantized"
    parser = _command(commands, "inspect", "show what is quantized, and which layers lose accuracy", model)
    add = parser.add_argument
    add("--all-rows", action="store_true", help="list every op, and fold no repeats")
    formats = ", ".join(SUFFIXES)
    add("--graph", type=Path, action="append", default=[], metavar="FILE", help=f"write the graph: {formats}")
    add("--float", metavar="MODEL", help="compare with this float model, on --data")
    add("--report", type=Path, metavar="FILE", help="write an HTML report; needs --float and --data")
    _add_least_sqnr(parser)
    _add_config(parser)
    _add_shape(parser)
    parser.set_defaults(runtime=None)
    _add_shared(parser, samples=32, batch_size=8)
    return parser


def _bench(commands: Any) -> argparse.ArgumentParser:
    model = "a saved model; or a float model, which is quantized for the timing only"
    parser = _command(commands, "bench", "time a model and each of its layers", model)
    add = parser.add_argument
    add("--float", metavar="MODEL", help="time this float model beside a saved one")
    add("--repeats", type=_count, metavar="N", help="take the median of N calls (default: a second's worth)")
    _add_config(parser)
    _add_shape(parser)
    parser.set_defaults(recipe="default", runtime=None)
    _add_shared(parser, samples=None, batch_size=1)
    return parser


def _add_config(parser: argparse.ArgumentParser) -> None:
    purpose = "keep the model's own class, with generate and the like, and don't make one graph"
    parser.add_argument("--keep-class", action="store_true", help=purpose)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--config", type=Path, metavar="FILE", help="a QConfigMapping as JSON")
    add("--mode", choices=MODES, default="auto", help="for every layer (default: auto)")


def _add_least_sqnr(parser: argparse.ArgumentParser) -> None:
    purpose = "fail, and save no model, if an output's SQNR is lower"
    parser.add_argument("--min-sqnr", type=_decibels, metavar="DB", help=purpose)


def _add_shape(parser: argparse.ArgumentParser) -> None:
    purpose = "use a random input, such as 1x3x224x224, in place of --data; once per input"
    parser.add_argument("--shape", type=_shape, action="append", metavar="NxCx..", help=purpose)


def _add_shared(parser: argparse.ArgumentParser, samples: int | None, batch_size: int) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder of pictures or recordings, a text file or a tensor file",
    )
    if samples is not None:
        add(
            "--samples", type=_count, default=samples, metavar="N", help=f"use N at most (default: {samples})"
        )
    add("--batch-size", type=_count, default=batch_size, metavar="N", help="default: %(default)s")
    add("--preprocess", metavar="MODULE:F", help="from a PIL picture to a tensor, or from strings to a batch")
    add("--image-size", type=_count, metavar="N", help="of pictures (default: the model's own, else 224)")
    add(
        "--mean",
        type=float,
        nargs="+",
        metavar="X",
        help="per channel (default: the model's own, else ImageNet's)",
    )
    add("--std", type=_positive, nargs="+", metavar="X", help="likewise")
    add("--column", metavar="NAME", help="the text's column, by name or from 1; or a field, as in data.text")
    add("--delimiter", type=_delimiter, metavar="C", help="between columns: a character, tab or none")
    purpose = "whether a table's quotes wrap cells, or are part of the text"
    add("--quotes", choices=("csv", "text"), help=purpose)
    purpose = "of a text file (default: UTF-8, else Windows-1252)"
    add("--encoding", type=_encoding, metavar="NAME", help=purpose)
    add("--max-length", type=_count, default=128, metavar="N", help="cut texts to N tokens (default: 128)")
    group = parser.add_argument_group("the float model")
    purpose = "for its builder, such as in_chans=1; once per argument"
    group.add_argument(
        "--model-arg", type=_setting, action="append", default=[], metavar="KEY=VALUE", help=purpose
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--weights", type=Path, metavar="FILE", help="load this state dict: .safetensors, .pt or .pth")
    add("--random-weights", action="store_true", help="don't download pretrained weights")
    add = parser.add_argument_group("general").add_argument
    add("--threads", type=_count, metavar="N", help="default: torch's")
    add("--json", action="store_true", help="print the result as JSON")
    add("-q", "--quiet", action="store_true", help="hide progress bars")
    add("--traceback", action="store_true", help="show where an error arose")


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _decibels(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text.lower().removesuffix("db"))):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of decibels, such as 20")


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _setting(text: str) -> tuple[str, Any]:
    """The value is a Python literal, or else text. "false" is False: as text, it would count as true."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE, such as in_chans=1")
    try:
        return key, ast.literal_eval(value.title() if value.lower() in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return key, value


def _delimiter(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "none": NO_DELIMITER}.get(text.lower(), text)
    if len(character) != 1 or character in '"\r\n ':
        raise argparse.ArgumentTypeError(
            f"{text!r} is not tab, none or one character, other than a quote or a space"
        )
    return character


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding such as cp1251 or shift_jis") from None
    return codecs.lookup(text).name


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(_count(part) for part in re.split(r"[x,\s]+", text.strip("()[] ").lower()))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x3x224x224") from None
