"""quantize, inspect and bench."""

import functools
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.capture.batches import Arguments, calls_from
from fxquant.cli.console import require, say
from fxquant.cli.data import NO_SAMPLES, Samples, draw, one_batch, stand_in_samples
from fxquant.cli.judging import judged, shortfall
from fxquant.cli.models import float_model
from fxquant.cli.outputs import Writer, check_outputs, text_writer, write_all
from fxquant.cli.routes import converted, converted_without_data, loaded, mapping_of, prepared, save_warm
from fxquant.cli.source import FloatModel
from fxquant.core.errors import ConfigError
from fxquant.debug import dump
from fxquant.debug.measurement import Measurement, measure, side_by_side_ms
from fxquant.debug.outline import outline
from fxquant.debug.parts import is_kept
from fxquant.debug.profile import profile_calls, rolled_up
from fxquant.debug.report import measured_page
from fxquant.debug.summary import summary
from fxquant.debug.tables import plain, printable, to_json
from fxquant.io.onnx.export import export_onnx


@dataclass
class Outcome:
    """One result, for people and for programs."""

    paragraphs: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    files: dict[Path, Writer] = field(default_factory=dict)
    in_place: Path | None = None
    failure: str | None = None
    """Why the command fails, although it has a result to show."""

    def written(self) -> "Outcome":
        write_all(self.files, self.in_place)
        self.data["files"] = [str(path) for path in self.files]
        if self.files:
            self.paragraphs.append(printable(f"Wrote {', '.join(self.data['files'])}."))
        return self


def quantize(options: Namespace) -> Outcome:
    check_outputs([options.output, options.report, options.onnx], [*_inputs(options), options.eval_data])
    if options.no_check and (options.report or options.min_sqnr is not None):
        raise ConfigError("--report and --min-sqnr need what the check measures. Leave out --no-check.")
    if options.runtime is not None and options.onnx is None:
        raise ConfigError("--runtime chooses the form of an ONNX file. Add --onnx FILE.")
    if options.onnx is not None:
        require("onnxscript", "onnx onnxscript")  # now, and not after a long calibration
    source = float_model(options.model, options)
    mapping_of(options)  # a slip shows before the data is read
    calibration, checking = _split(source, options)
    batches = calibration.batches(options.batch_size)
    quantized = converted(source, batches, options) if batches else converted_without_data(source, options)
    outcome = Outcome(data={"calibration_samples": len(calibration), "keeps_class": is_kept(quantized)})
    (single, *_) = (calibration or checking)[:1].batches(1) or [one_batch(source.module, source, options)]
    if checking and not options.no_check:
        _check(outcome, source, quantized, checking, options, shown=5)
    share = outcome.data.setdefault("int8_share", summary(quantized).int8_share)
    ranges = f"calibrated on {len(calibration)} samples" if calibration else "with ranges found in each call"
    outcome.paragraphs.append(f"{share:.1%} of the multiply-adds with weights are int8, {ranges}.")
    if outcome.failure is not None:
        outcome.failure += " No model was saved."
        return outcome.written()
    models: dict[Path, Writer] = {options.output: functools.partial(save_warm, quantized, source, single)}
    if options.onnx is not None:
        args, kwargs = _call(quantized, batches[0] if batches else single)
        export = functools.partial(export_onnx, example_kwargs=kwargs, runtime=options.runtime)
        models[options.onnx], outcome.in_place = functools.partial(export, quantized, args), options.onnx
    outcome.files = models | outcome.files
    if is_kept(quantized):
        call = f"fxquant.load({str(options.output)!r}, into=float_model)"
        outcome.paragraphs.append(f"The model keeps its class. Load it with {call}.")
    return outcome.written()


def inspect(options: Namespace) -> Outcome:
    check_outputs([*options.graph, options.report], _inputs(options))
    suffixes = {path: dump.format_of(path) for path in options.graph}
    if (options.report or options.min_sqnr is not None) and not (options.float and options.data):
        raise ConfigError("A report or --min-sqnr needs a saved model, --float MODEL and --data PATH.")
    model, source = _models(options)
    if source is not None and model is source.module:
        model = prepared(source, one_batch(model, source, options), options)
    elif options.data is not None and source is None:
        raise ConfigError("--data is for a comparison. Add --float with the model that was quantized.")
    elif options.data is None and source is not None and not is_kept(model):
        raise ConfigError("A comparison needs a saved model, --float MODEL and --data PATH.")
    table = summary(model)
    outcome = Outcome([table.table() if options.all_rows else table.brief("--all-rows")], table.to_dict())
    for path, suffix in suffixes.items():
        outcome.files[path] = text_writer(dump.render(model, outline(model), suffix))
    if options.float and options.data and source is not None:
        samples = draw(options.data, options.samples, model, source, options)
        _check(outcome, source, model, samples, options, shown=None)
    return outcome.written()


def bench(options: Namespace) -> Outcome:
    model, source = _models(options)
    batch = one_batch(model, source, options)
    if source is not None and model is source.module:
        say("quantizing on one batch, which is enough for a timing")
        model = converted(source, [batch], options)
    arguments = _call(model, batch)
    times = rolled_up(profile_calls(model, arguments, options.repeats))
    outcome = Outcome([repr(times)], times.to_dict())
    if source is not None:
        float_ms, int8_ms = side_by_side_ms(source.module, model, arguments, options.repeats)
        outcome.data.update(float_ms=float_ms, int8_ms=int8_ms)
        outcome.paragraphs.append(_speed(float_ms, int8_ms))
    return outcome


def _inputs(options: Namespace) -> list[Any]:
    names = (options.model, getattr(options, "float", None), options.preprocess)
    files = [name.rpartition(":")[0] or name for name in names if name]
    return [*files, options.data, options.config, options.weights]


def _models(options: Namespace) -> tuple[nn.Module, FloatModel | None]:
    """The model that MODEL names, saved or float; and the float one, if there is one."""
    if Path(options.model).is_file() and not options.model.endswith(".py"):
        if options.config is not None or options.mode != "auto":
            raise ConfigError(f"{options.model} is quantized already. Leave out --config and --mode.")
        source = options.float and float_model(options.float, options)
        return loaded(options.model, source or None), source or None
    source = float_model(options.model, options)
    if options.float:
        raise ConfigError(f"--float goes with a saved model, and {options.model} is a float one.")
    return source.module, source


def _call(model: nn.Module, batch: Any) -> Arguments:
    return next(calls_from(model, [batch]))


def _split(source: FloatModel, options: Namespace) -> tuple[Samples, Samples]:
    """Samples to calibrate on, and samples to check on."""
    if options.data is None:
        return NO_SAMPLES, _samples_without_data(source, options)
    holds_out = options.eval_data is None and not options.no_check
    count = options.samples + holds_out * options.eval_samples
    drawn = draw(options.data, count, source.module, source, options)
    calibration, rest = drawn[: options.samples], drawn[options.samples :]
    if options.eval_data is not None:
        return calibration, draw(options.eval_data, options.eval_samples, source.module, source, options)
    if holds_out and not rest:
        say("checking on calibration samples, as none are left over; --eval-data gives a fairer figure")
    return calibration, rest or calibration[: options.eval_samples]


def _samples_without_data(source: FloatModel, options: Namespace) -> Samples:
    if source.generate is None:
        raise ConfigError("Pass --data: samples to calibrate on, or one as the example for tracing.")
    if options.eval_data is not None:
        return draw(options.eval_data, options.eval_samples, source.module, source, options)
    samples = stand_in_samples(source)
    if samples is None and (options.report or options.min_sqnr is not None):
        raise ConfigError("--report and --min-sqnr need samples to check on. Pass --eval-data.")
    if not options.no_check:
        done = "checking on one sentence" if samples else "the error is not checked"
        say(f"{done}; --eval-data gives a fair figure")
    return samples or NO_SAMPLES


def _check(
    outcome: Outcome,
    source: FloatModel,
    quantized: nn.Module,
    samples: Samples,
    options: Namespace,
    shown: int | None,
) -> None:
    """Add the error, the size and the speed on one sample, and the report if one is wanted."""
    calls = calls_from(quantized, _with_bar(samples.batches(options.batch_size), options))
    with judged(source, quantized):
        result = measure(source.module, quantized, calls, _call(quantized, samples[:1].batches(1)[0]))
    outcome.failure = shortfall(result.comparison, options.min_sqnr)
    outcome.data.update(plain(result.figures), eval_samples=len(samples), layers=result.comparison.rows)
    outcome.data.update(outputs=result.comparison.outputs, suggestion=result.comparison.suggestion)
    outcome.paragraphs += [result.comparison.table(shown) + _json_rule(result), _figures(result)]
    if options.report is not None:
        title = options.model if options.command == "quantize" else Path(options.model).name
        outcome.files[options.report] = text_writer(measured_page(title, quantized, result))


def _with_bar(batches: Iterable[Any], options: Namespace) -> Iterator[Any]:
    from tqdm import tqdm

    yield from tqdm(batches, "Checking", disable=options.quiet, unit="batch")


def _json_rule(result: Measurement) -> str:
    if (worst := result.comparison.worst) is None:
        return ""
    return f"\nOr, as a --config file: {to_json({'module_name': {worst.name: None}})}"


def _figures(result: Measurement) -> str:
    before, after = result.figures.float_bytes, result.figures.int8_bytes
    size = f"Size: float {before / 1e6:.3g} MB, int8 {after / 1e6:.3g} MB ({before / max(after, 1):.1f}x)."
    return f"{size}\n{_speed(result.figures.float_ms, result.figures.int8_ms)}"


def _speed(float_ms: float, int8_ms: float) -> str:
    return f"Time: float {float_ms:.2f} ms, int8 {int8_ms:.2f} ms ({float_ms / int8_ms:.1f}x)."


COMMANDS = {"quantize": quantize, "inspect": inspect, "bench": bench}
