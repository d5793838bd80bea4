"""Convs of stride 1 with fewer multiplications, and exactly the same integers.

Only h and w are transformed. Where a kernel has depth, tiles are staged in order along d, so that a row of the
product runs on into the next tiles and no tile is transformed twice. The rows that run past the last plane are
computed too, and dropped.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import I64, Builder
from fxquant.backends.cpu.layers import algorithm, transforms
from fxquant.backends.cpu.layers.algorithm import Algorithm, band_rows, odd_lines
from fxquant.backends.cpu.layers.direct import product_for
from fxquant.backends.cpu.layers.epilogue import PLACE
from fxquant.backends.cpu.layers.multiply import multiply, pack_panels, prefetch_stride
from fxquant.backends.cpu.layers.problem import BLOCK, Filter, Sizes, Triple, block_channels, channel_sums
from fxquant.backends.cpu.layers.toom_cook import LARGEST_SIZE, Form, form, gain
from fxquant.backends.cpu.memory import ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target
from fxquant.backends.cpu.threads import scratch_tag

Forms = tuple[Form, Form]

_KEPT_TRANSFORMED = 300 << 10
"""Transformed weights are up to eight times as large. Above this many bytes they are made as they are used."""
_SMALL_BAND, _LARGE_BAND = 96 << 10, 1 << 20
_EPILOGUE_ROWS = 64

# What one position of one vector costs, in dot products: to transform inputs, results and weights, and to read
# transformed weights from memory. Measured on Ice Lake for targets with `byte_products`, and on Zen 3.
_TRANSFORM_COSTS = {True: (17, 11, 11, 24), False: (7, 7, 4, 4)}
# And what one input of a direct product costs: for each vector of outputs, and to stage it.
_DIRECT_COST = {"bytes": (0.25, 0.08), "small": (0.38, 0.5), "words": (0.5, 0.15)}


def winograd(k: Builder, high: Form, wide: Form, transforms_weights: bool) -> None:
    """A task is one block of channels for one band of tiles, with a matrix product for each position."""
    tiles, band, blocks, outputs, dwords = k.integers("tiles band blocks outputs dwords")
    staging, patch, places = algorithm.scratch_parts(k, "staging patch places")
    products, sums, row_panels = algorithm.scratch_parts(k, "products sums row_panels")
    panel_channels, block = len(k.target.tile_rows) * k.lanes, BLOCK * k.lanes
    results, positions = high.outputs * wide.outputs, high.size * wide.size
    channel_bytes = dwords * (2 * high.taps * wide.taps if transforms_weights else 4 * positions)
    with k.tasks() as task:
        band_index, index = k.unravel(task, blocks)
        first, start = band_index * band, index * block
        count, end = k.minimum(band, tiles - first), k.minimum(start + block, outputs)
        with k.when(k.load(I64, scratch_tag(k)).differs(band_index + 1)):
            k.store(band_index + 1, scratch_tag(k))
            k.routine("transform_inputs")(first, count + k.integer("kernel_d") - 1, staging, patch, places)
        with k.loop(start, end, panel_channels) as channel:
            weights = k.pointer("weights") + channel * channel_bytes
            width = k.minimum((outputs - channel + k.lanes - 1) & -k.lanes, panel_channels)
            panel_bytes, share = width * dwords * 4, channel_bytes * panel_channels // positions
            multiply_panel = k.routine_if(channel + panel_channels >= outputs, "multiply")
            fetch = prefetch_stride(k, "words", share, count, dwords)
            with k.loop(0, high.size) as row:
                if transforms_weights:
                    stride, vectors = panel_bytes + 64, width // k.lanes * dwords
                    k.routine("transform_weights")(row, weights, vectors, row_panels, stride)
                with k.loop(0, wide.size) as column:
                    position = row * wide.size + column
                    if transforms_weights:
                        panel = row_panels + column * stride
                        upcoming = weights + channel_bytes * panel_channels + position * share
                    else:
                        panel = weights + position * panel_bytes
                        upcoming = panel + panel_bytes
                    centring = position.equals(high.at_one * wide.size + wide.at_one)
                    source = staging + position * k.integer("staged_stride")
                    initial = k.where(centring, k.pointer("centring") + channel * 4, k.pointer("zeros"))
                    target = products + position * k.integer("product_stride") + (channel - start) * 4
                    multiply_panel(source, count, panel, initial, target, upcoming, fetch)
        with k.loop(0, count, _EPILOGUE_ROWS // results) as tile:
            some = k.minimum(count - tile, _EPILOGUE_ROWS // results)
            initial = k.pointer("initial") + start * 4
            source = products + tile * (4 * block)
            k.routine("transform_results")(source, some, (end - start) * 4, initial, sums)
            epilogue = k.routine_if(end.equals(outputs), "epilogue")
            epilogue(sums, some * results, places + tile * (results * PLACE), start)


def _tile_counts(forms: Forms, windows: Triple, depth: int, dilation: Triple) -> list[int]:
    axes = zip(forms, windows[1:], dilation[1:], strict=True)
    return [windows[0] + depth - 1, *(gap * ceil_div(n, gap * f.outputs) for f, n, gap in axes)]


def _keeps_transformed(filter: Filter, forms: Forms) -> bool:
    return 2 * forms[0].size * forms[1].size * math.prod(filter.weights.shape[:3]) <= _KEPT_TRANSFORMED


def best_forms(
    filter: Filter, batch: int, windows: Triple, target: Target, is_wide: bool = False
) -> Forms | None:
    """The exact forms that take the least time at this size, if they clearly beat the direct product.

    A 16-bit input takes them twice, once for each of its bytes, and the direct product once.
    """
    outputs, inputs, depth, *kernel = filter.weights.shape
    plain = filter.groups == 1 and filter.stride == (1, 1, 1) and filter.weights.dtype == torch.int8
    if not plain or not target.word_products or max(kernel) == 1 or (depth > 1 and filter.dilation[0] > 1):
        return None
    vectors, dwords = ceil_div(outputs, target.lanes), depth * ceil_div(inputs, 2)
    per_vector, to_stage = _DIRECT_COST["words" if is_wide else product_for(filter, 0, target)]
    input_cost, result_cost, weight_cost, read_cost = _TRANSFORM_COSTS[target.byte_products]
    direct = (
        batch * math.prod(windows) * inputs * math.prod(filter.kernel) * (per_vector * vectors + to_stage)
    )
    best, least = None, 0.95 * direct / (1 + is_wide)
    reach = 128 * int(channel_sums(filter.weights, absolute=True).max())
    for size in range(max(kernel) + 1, LARGEST_SIZE + 1):
        high, wide = (form(size - taps + 1 if taps > 1 else 1, taps) for taps in kernel)
        weights_fit = 128 * gain(high.weights) * gain(wide.weights) < 2**15
        inputs_fit = 255 * gain(high.inputs) * gain(wide.inputs) < 2**15
        if not (weights_fit and inputs_fit) or reach << transforms.split_divisor(high, wide)[1] >= 2**31:
            continue
        tiles = batch * math.prod(_tile_counts((high, wide), windows, depth, filter.dilation))
        per_tile = dwords * vectors + input_cost * ceil_div(inputs, 2 * target.lanes) + result_cost * vectors
        keeps = _keeps_transformed(filter, (high, wide))
        per_weight = read_cost if keeps else weight_cost * max(tiles / 48, 1)
        cost = tiles * per_tile + dwords * vectors * per_weight
        if cost * high.size * wide.size < least:
            best, least = (high, wide), cost * high.size * wide.size
    return best


def _pack_transformed(forms: Forms, weights: torch.Tensor, resources: Resources) -> torch.Tensor:
    matrices = (torch.tensor(f.weights, dtype=torch.int32, device="cpu") for f in forms)
    transformed = (weights.int() @ torch.kron(*matrices).T).to(torch.int16)
    return pack_panels(transformed.transpose(1, 2)[None], resources, 2)


def _pack_taps(weights: torch.Tensor, resources: Resources) -> torch.Tensor:
    """In the order panel, dword, vector, tap, lane, and the dword's two inputs."""
    (outputs, _, taps), lanes = weights.shape, resources.target.lanes
    if outputs % lanes:
        weights = F.pad(weights, (0, 0, 0, 0, 0, -outputs % lanes))
    vectors = weights.reshape(len(weights) // lanes, lanes, -1, 2, taps)
    width = len(resources.target.tile_rows)
    packed = resources.reserve(vectors.shape, torch.int8)
    for panel, source in zip(packed.split(width), vectors.split(width), strict=True):
        ordered = source.permute(2, 0, 4, 1, 3)
        for half in (0, 1):
            panel.view(ordered.shape)[..., half] = ordered[..., half]
    return packed


class Winograd(Algorithm):
    def __init__(self, filter: Filter, resources: Resources, zero_point: int | None, forms: Forms) -> None:
        super().__init__(filter, resources)
        high, wide = self.forms = forms
        self.name = f"winograd {high.outputs}x{wide.outputs}"
        self.dilation, self.positions = filter.dilation, high.size * wide.size
        self.transforms_weights = not _keeps_transformed(filter, forms)
        channels, self.depth = filter.weights.shape[1:3]
        pack = _pack_taps if self.transforms_weights else functools.partial(_pack_transformed, forms)
        planes = filter.weights.flatten(3).transpose(1, 2)
        packed = pack((F.pad(planes, (0, 0, 0, 1)) if channels % 2 else planes).flatten(1, 2), resources)
        self.dwords = self.depth * ceil_div(channels, 2)
        self.blocks = ceil_div(self.group_channels, block_channels(self.target))
        self.pitch = round_up(2 * channels, 4 * self.target.lanes if self.depth == 1 else 4)
        patch_pitch = odd_lines(channels)
        self._patch_bytes = self.positions * patch_pitch
        # Taking 128 from every input halves the results' range. One product is enough to do it for all.
        share = math.prod(f.divisor // f.results[0][f.at_one] for f in forms)
        self.arguments |= {
            "weights": resources.keep(packed),
            "centring": resources.constant((self.weight_sums * (-128 * share)).to(torch.int32)),
            "zeros": resources.constant(torch.zeros(block_channels(self.target), device="cpu")),
            "initial": resources.constant(self.initial_sums(zero_point, 128)),
            **self.for_panels("multiply", multiply, "words", pitch=self.pitch, dwords=self.dwords),
            "blocks": self.blocks,
            "outputs": self.group_channels,
            "channels": channels,
            "dwords": self.dwords,
            "pitch": self.pitch,
            "patch_pitch": patch_pitch,
        }
        if self.transforms_weights:
            transform = resources.routine(transforms.transform_weights, *forms)
            self.arguments["transform_weights"] = transform.bind({})
        self._routine = resources.routine(winograd, *forms, self.transforms_weights).partial(self.arguments)
        stages: list[Any] = [(transforms.transform_inputs, self.depth > 1), (transforms.transform_results,)]
        self._transforms = {
            generator.__name__: resources.routine(generator, *forms, *options).partial(self.arguments)
            for generator, *options in stages
        }

    def plan(self, plan: LaunchPlan, sizes: Sizes, arguments: dict[str, Any]) -> None:
        high, wide = self.forms
        tiles_d, tiles_h, tiles_w = _tile_counts(self.forms, sizes.windows, self.depth, self.dilation)
        halo, block_bytes = self.depth - 1, 4 * block_channels(self.target)
        tiles = sizes.batch * tiles_d * tiles_h * tiles_w - halo
        # Weights that are transformed for every band call for large bands.
        budget = _LARGE_BAND if self.transforms_weights else _SMALL_BAND
        most = min(budget // (self.positions * (self.pitch + block_bytes)), 64)
        band = band_rows(tiles, most, self.tile_rows, plan.threads, self.blocks)
        # A tile is staged in whole vectors, of which the last may reach into the next tile's place.
        staged_stride = odd_lines((band + halo) * self.pitch + -self.pitch % (4 * self.target.lanes))
        product_stride = odd_lines(band * block_bytes)
        layout = algorithm.scratch_layout(
            places=(band + halo) * high.outputs * wide.outputs * PLACE,
            sums=_EPILOGUE_ROWS * block_bytes,
            patch=self._patch_bytes,
            products=self.positions * product_stride,
            staging=self.positions * staged_stride,
            row_panels=self.transforms_weights * wide.size * (self.dwords * block_bytes + 64),
        )
        arguments.update(layout, tiles_d=tiles_d, tiles_h=tiles_h, tiles_w=tiles_w, tiles=tiles, band=band)
        arguments.update(staged_stride=staged_stride, product_stride=product_stride)
        for name, transform in self._transforms.items():
            arguments[name] = transform.bind(arguments)
        plan.add(self._routine.bind(arguments), ceil_div(tiles, band) * self.blocks, layout["scratch"])
