"""torch's and Hugging Face's transformers, with their masks, inputs and outputs."""

import pickle
import warnings

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import assert_matches, sqnr
from tests.support.nets import net


def padding(batch, length):
    return torch.arange(length) >= torch.randint(2, length + 1, (batch, 1))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_masks_of_torch_transformers():
    def forward(m, source, target, padded):
        future = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        memory = m.t.encoder(source, src_key_padding_mask=padded)
        return memory, m.t.decoder(target, memory, tgt_mask=future, memory_key_padding_mask=padded)

    def inputs(batch, length):
        return torch.randn(batch, length, 16), torch.randn(batch, length - 1, 16), padding(batch, length)

    model = net(forward, t=nn.Transformer(16, 2, 1, 1, 32, batch_first=True))
    prepared = fxquant.prepare_fx(model, None, inputs(2, 6))
    source, target, padded = inputs(5, 9)
    for mask in (padded, padded.flip(1)):
        assert_matches(model, prepared, (source, target, mask), 90)
    quantized = fxquant.convert_fx(prepared)
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, (source, target, padded))


def test_attention_with_other_key_widths_and_returned_weights():
    attention = nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True)
    model = net(lambda m, q, k, v: m.attention(q, k, v), attention=attention)
    inputs = torch.randn(5, 3, 8), torch.randn(7, 3, 4), torch.randn(7, 3, 6)
    prepared = fxquant.prepare_fx(model, None, inputs)
    for call in (inputs, tuple(x[:4, :1] for x in inputs)):
        assert_matches(model, prepared, call, 90)
    quantized = fxquant.convert_fx(prepared)
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, inputs)


def text(batch, length):
    return {
        "input_ids": torch.randint(50, (batch, length)),
        "attention_mask": torch.ones(batch, length).long(),
    }


def tiny(name):
    transformers = pytest.importorskip("transformers")
    if name == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=50, n_layer=1, n_embd=32, n_head=2, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64}
    if name == "llama":
        config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
        return transformers.LlamaForCausalLM(config).eval()
    return transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2)).eval()


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_hugging_face_models_keep_their_inputs_and_outputs(name, capfd):
    model, padded = tiny(name), text(4, 11)
    padded["attention_mask"][1, 6:] = 0
    calls = [text(1, 7), padded, text(2, 1)]
    capfd.readouterr()
    with warnings.catch_warnings(action="error"):
        quantized = pickle.loads(pickle.dumps(fxquant.quantize(model, calls, progress=False)))
    assert capfd.readouterr() == ("", "")
    assert fxquant.summary(quantized).int8_share == 1
    for call in calls:
        with torch.no_grad():
            expected, actual = (
                model(**call),
                quantized(call["input_ids"], attention_mask=call["attention_mask"]),
            )
        assert (type(actual), list(actual)) == (type(expected), list(expected))
        assert sqnr(expected[0], actual[0]) > 28
    if name != "bert":
        assert type(actual[1]) is type(expected[1])
        assert actual[1].get_seq_length() == 1
