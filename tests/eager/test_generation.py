"""transformers' `generate` on converted models, whose blocks run as graphs around their key-value caches."""

import copy
import pickle

import pytest
import torch
import transformers

import fxquant
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.eager.graphs import templates
from fxquant.eager.graphs.cache_room import appended
from fxquant.eager.graphs.cached_call import CachedRequest
from fxquant.eager.graphs.gate import without_graphs
from tests.eager.kept import fused
from tests.support.checks import sqnr
from tests.support.strict import no_fallback  # noqa: F401

TOKENS = {
    "vocab_size": 300,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
    "initializer_range": 0.1,
}
DECODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = DECODER | {"num_key_value_heads": 2}
PAIR = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "decoder_start_token_id": 2}
PAIR |= {
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "phi3": GROUPED,
    "gpt2": DECODER | {"scale_attn_by_inverse_layer_idx": True},
    "bloom": DECODER,
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": PAIR,
}


def build(kind, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TOKENS, **CONFIGS[kind])
    maker = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    return maker.from_config(config, **options).eval().to(dtype)


def prompt(batch=1, length=6, padding=0):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(3, 300, mask.shape), "attention_mask": mask}


def logits(model, inputs, steps=8, **options):
    """Of a fixed continuation, so that two models see the same tokens."""
    result = model.generate(
        **inputs,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda row, seen: [3 + (37 * len(seen) + 11 * row) % 290],
        **options,
    )
    return torch.stack(result.logits).float()


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or original(*a, **k))
    return calls


@pytest.fixture(scope="module")
def llama():
    return (model := build("llama")), fxquant.quantize_dynamic(model)


@pytest.mark.parametrize(
    ("kind", "options", "padding"),
    [
        *((kind, {}, 2 * (kind in ("llama", "t5"))) for kind in CONFIGS),
        ("llama", {"dtype": torch.bfloat16}, 0),
        ("llama", {"dtype": torch.float16, "attn_implementation": "eager"}, 2),
    ],
)
def test_blocks_are_fused_and_no_token_is_planned_for(kind, options, padding, monkeypatch):
    model, inputs = build(kind, **options), prompt(1 + (padding > 0), padding=padding)
    quantized = fxquant.quantize_dynamic(model)
    assert sqnr(logits(model, inputs), logits(quantized, inputs)) > 25
    plans = count_calls(monkeypatch, NativeSegment, "_plan")
    assert sqnr(logits(model, inputs, 80), logits(quantized, inputs, 80)) > 25
    assert not plans
    blocks = [path for path in fused(quantized) if "encoder" not in path]
    assert [path.rpartition(".")[2] for path in blocks] == ["0", "1"]


def test_like_blocks_share_a_capture_and_a_file_needs_none(monkeypatch, tmp_path):
    captures, inputs = count_calls(monkeypatch, templates, "capture"), prompt()
    quantized = fxquant.quantize_dynamic(build("llama"))
    expected = logits(quantized, inputs)
    assert len(captures) == 2 and torch.equal(logits(quantized, inputs), expected)
    fxquant.save(quantized, tmp_path / "llama.fxq")
    loaded = fxquant.load(tmp_path / "llama.fxq", into=build("llama"))
    rehearsals = count_calls(monkeypatch, CachedRequest, "rehearse")
    assert (
        torch.equal(logits(loaded, inputs), expected)
        and len(rehearsals) == 2
        and len(captures) == 2
        and len(fused(loaded)) == 2
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_k": 2},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_strategy_scores_its_tokens_as_float_does(llama, options):
    (model, quantized), ids = llama, torch.tensor([[5, 6, 7, 8, 5, 6, 7, 8, 5, 6]])
    torch.manual_seed(0)
    result = quantized.generate(
        ids, max_new_tokens=8, output_logits=True, return_dict_in_generate=True, **options
    )
    rows = result.beam_indices[0] if "num_beams" in options else [0] * 8
    scores = torch.stack([step[row] for step, row in zip(result.logits, rows, strict=True)])
    with torch.no_grad():
        assert sqnr(model(result.sequences).logits[0, 9:-1], scores) > 25


@torch.no_grad()
def test_a_cache_can_be_continued_twice_cropped_and_copied(llama):
    def steps(each):
        cache = transformers.DynamicCache()
        name = next(
            name for name in ("cache", "past_key_values") if name in each.forward.__wrapped__.__annotations__
        )

        def feed(cache, *ids):
            return each(torch.tensor([ids]), **{name: cache}).logits[:, -1]

        results = [feed(cache, 5, 6, 7), feed(cache, 8), feed(cache, 9)]
        shallow = copy.copy(cache)
        shallow.layers = [copy.copy(layer) for layer in cache.layers]
        forks = [cache, shallow, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
        results += [feed(fork, 20 + 40 * number) for _ in range(2) for number, fork in enumerate(forks)]
        held = cache.layers[1].values
        cache.crop(-2)
        return torch.cat([*results, feed(cache, 30), feed(cache, 31, 32)]), held

    with torch.inference_mode():
        actual = steps(llama[1])
    for want, got in zip(steps(llama[0]), actual, strict=True):
        assert min(map(sqnr, want, got)) > 25


def test_appending_copies_seldom():
    past, expected, addresses = torch.zeros(2, 3, 1, 4), [torch.zeros(2, 3, 1, 4)], []
    for _ in range(1000):
        expected.append(torch.randn(2, 3, 1, 4))
        addresses.append((past := appended(past, expected[-1])).data_ptr())
    assert torch.equal(past, torch.cat(expected, 2))
    assert sum(map(int.__ne__, addresses, addresses[1:])) < 10


def test_a_block_that_does_more_with_its_cache_runs_its_own_code():
    def forward(self, hidden_states, **kwargs):
        cache = next(value for value in kwargs.values() if isinstance(value, transformers.Cache))
        result = type(self).forward(self, hidden_states, **kwargs)
        if self.self_attn.layer_idx:
            return result + cache.layers[0].values.mean()
        cache.layers[0].values.mul_(1.1)
        return result

    model, inputs = build("llama"), prompt()
    quantized = fxquant.quantize_dynamic(model)
    for block in (*model.model.layers, *quantized.model.layers):
        block.forward = forward.__get__(block)
    assert sqnr(logits(model, inputs), logits(quantized, inputs)) > 25
    assert not {"model.layers.0", "model.layers.1"} & set(fused(quantized))


def test_an_edit_between_tokens_is_followed(llama):
    quantized, inputs = copy.deepcopy(llama[1]), prompt()
    before = logits(quantized, inputs)
    quantized.model.layers[1].self_attn.scaling *= -4
    after = logits(quantized, inputs)
    with without_graphs():
        assert sqnr(logits(quantized, inputs), after) > 25 > sqnr(before, after)


@torch.no_grad()
def test_a_position_bias_is_worked_out_once_for_each_length(monkeypatch):
    quantized, inputs = fxquant.quantize_dynamic(build("t5")), prompt()
    logits(quantized, inputs)
    expected, table = logits(quantized, inputs, 12), quantized.decoder.block[0].layer[0]
    lookups = count_calls(monkeypatch, torch, "embedding")
    assert torch.equal(logits(quantized, inputs, 12), expected) and len(lookups) < 4
    table.SelfAttention.relative_attention_bias.weight.normal_(0, 20)
    after = logits(quantized, inputs, 12)
    with without_graphs():
        assert sqnr(logits(quantized, inputs, 12), after) > 25 > sqnr(expected, after)
