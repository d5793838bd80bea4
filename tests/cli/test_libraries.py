"""Libraries' models by name, with the checkpoints that people train."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fxquant
from fxquant.cli.arguments import parse
from fxquant.cli.data import draw, one_batch
from fxquant.cli.models import float_model
from tests.support.checks import sqnr

pytestmark = pytest.mark.usefixtures("workplace")
timm, torchvision, transformers = map(pytest.importorskip, ("timm", "torchvision", "transformers"))


def built(name, line=""):
    """The float model, and a batch of the photos for it."""
    options = parse(["inspect", name, "-q", *line.split()])
    source = float_model(name, options)
    return source.module, draw(Path("photos"), 2, source.module, source, options).batches(2)[0]


@torch.no_grad()
def assert_same(model, trained, x):
    torch.testing.assert_close(model(x), trained.eval()(x))


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("test_resnet", {"num_classes": 7}, (3, 160, 160)),
        ("test_resnet", {"num_classes": 0, "in_chans": 1}, (1, 160, 160)),
        ("test_vit", {"img_size": 48, "in_chans": 1, "num_classes": 3}, (1, 48, 48)),
        ("test_vit", {"img_size": 256}, (3, 256, 256)),
    ],
)
def test_a_timm_model_is_built_to_fit_its_checkpoint(name, settings, shape):
    trained = timm.create_model(name, **settings)
    torch.save(trained.state_dict(prefix="model."), "best.pt")
    model, x = built(f"timm:{name}", "--weights best.pt")
    assert x.shape[1:] == shape
    assert_same(model, trained, x)


def test_a_checkpoint_of_timms_training_script_gives_its_preprocessing(run):
    trained = timm.create_model("test_resnet", num_classes=7).eval()
    training = Namespace(img_size=32, mean=[0.0], std=[0.5])
    torch.save({"epoch": 9, "args": training, "state_dict": trained.state_dict()}, "best.pth.tar")
    x = built("timm:test_resnet", "--weights best.pth.tar")[1]
    assert (x.shape[2], x.min() >= 0, x.max() > 1) == (32, True, True)
    run("quantize timm:test_resnet --weights best.pth.tar --data photos -o net.fxq --no-check")
    assert "num_classes=7" in run.errors
    assert sqnr(trained(x).detach(), fxquant.load("net.fxq")(x)) > 20


def test_a_timm_model_with_another_size_or_other_channels_gets_such_pictures():
    Path("nets.py").write_text(
        "import timm\nbuild = lambda: timm.create_model('test_vit', img_size=32, in_chans=1)"
    )
    for name, line in (
        ("nets.py:build", ""),
        ("timm:test_vit", "--random-weights --model-arg img_size=32 --model-arg in_chans=1"),
        ("timm:test_vit", "--random-weights --image-size 32 --model-arg in_chans=1"),
    ):
        model, x = built(name, line)
        assert (x.shape, model(x).shape) == ((2, 1, 32, 32), (2, 1000))
    with pytest.raises(fxquant.FxQuantError, match=r"takes Nx4x160x160.*\.npy"):
        built("timm:test_resnet", "--random-weights --model-arg in_chans=4")


def test_a_checkpoint_of_another_model_is_refused_with_the_shapes():
    torch.save(timm.create_model("test_vit", embed_dim=32).state_dict(), "best.pt")
    with pytest.raises(fxquant.FxQuantError, match=r"is \[1, 1, 32\] there and \[1, 1, 64\].*--model-arg"):
        built("timm:test_vit", "--weights best.pt")


@pytest.mark.parametrize("name", ["inception_v3", "googlenet"])
def test_a_fine_tuned_inception_keeps_transform_input(name, capsys):
    trained = torchvision.models.get_model(name, transform_input=True, init_weights=False)
    trained.fc = torch.nn.Linear(trained.fc.in_features, 5)  # the auxiliary head keeps its thousand
    torch.save(trained.state_dict(), "best.pt")
    model, x = built(f"torchvision:{name}", "--weights best.pt --image-size 75")
    assert model.transform_input
    assert "transform_input=False" in capsys.readouterr().err
    assert_same(model, trained, x)


def test_a_video_model_has_a_made_up_input_and_takes_clips(run):
    options = parse(["bench", "torchvision:r3d_18", "--random-weights"])
    source = float_model(options.model, options)
    assert [x.shape for x in one_batch(source.module, source, options)] == [(1, 3, 16, 112, 112)]
    np.save("clips.npy", np.ones((1, 3, 2, 16, 16)))
    assert run("inspect torchvision:r3d_18 --random-weights --data clips.npy")["int8_share"] == 1


def test_a_detector_is_saved_with_its_class_and_judged_by_its_anchors(run):
    def detector():
        return torchvision.models.detection.ssdlite320_mobilenet_v3_large(
            weights_backbone=None, num_classes=3
        )

    trained, pictures = (
        detector().eval(),
        [torchvision.transforms.ToTensor()(Image.open("photos/cats/0.JPG"))],
    )
    torch.save(trained.state_dict(), "best.pt")
    line = "quantize MODEL --weights best.pt --data photos/cats/0.JPG -o net.fxq"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXQUANT_GRAPHS", "0")  # capture takes seconds, and has its own tests
        result = run(line, "torchvision:ssdlite320_mobilenet_v3_large")
        (found,) = fxquant.load("net.fxq", into=detector())(pictures)
    assert (result["keeps_class"], result["int8_share"]) == (True, 1)
    assert "error is that of head" in run.errors
    assert result["layers"] and not np.isnan(float(result["output_sqnr"]))
    assert found["boxes"].shape[1] == 4


def gpt2_folder(cls):
    words = ["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz", "Ġ"]
    transformers.GPT2Tokenizer({word: n for n, word in enumerate(words)}, []).save_pretrained("gpt")
    config = transformers.GPT2Config(
        vocab_size=28, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    (model := cls(config).eval()).save_pretrained("gpt")
    Path("lines.txt").write_text("a good film\nbad\nnot so bad\n")
    return model


def test_a_gpt2_classifier_with_no_pad_token(run):
    model = gpt2_folder(transformers.GPT2ForSequenceClassification)
    assert not run("quantize hf:gpt --data lines.txt -o net.fxq --min-sqnr 20")["keeps_class"]
    ids = torch.tensor([[2, 1, 4, 0, 0], [2, 1, 4, 27, 5]])
    padded = fxquant.load("net.fxq")(input_ids=ids, attention_mask=(ids > 0).long()).logits
    assert sqnr(model(ids[:1, :3]).logits.detach(), padded[:1]) > 15


def test_a_language_model_needs_no_data_and_generates(run):
    model = gpt2_folder(transformers.GPT2LMHeadModel)
    result = run("quantize hf:gpt -o net.fxq --min-sqnr 20")
    assert (result["keeps_class"], result["calibration_samples"], result["int8_share"]) == (True, 0, 1)
    loaded = fxquant.load("net.fxq", into=transformers.GPT2LMHeadModel.from_pretrained("gpt"))
    prompt = {"input_ids": torch.tensor([[2, 1, 4]]), "attention_mask": torch.ones(1, 3).long()}
    asked = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = (each.generate(**prompt, **asked).logits[0] for each in (model, loaded))
    assert sqnr(expected, actual) > 20


def test_a_language_model_takes_the_suggested_config_without_data(run, monkeypatch):
    monkeypatch.setenv("FXQUANT_GRAPHS", "0")
    gpt2_folder(transformers.GPT2LMHeadModel)
    Path("int8.json").write_text('{"module_name": {"transformer.h.0.mlp.c_fc": null}}')
    assert 0.5 < run("quantize hf:gpt -o net.fxq --config int8.json --no-check")["int8_share"] < 0.9
    with pytest.raises(fxquant.FxQuantError, match="Pass --data"):
        run("quantize hf:gpt -o net.fxq --mode static")


def recordings():
    Path("sounds").mkdir()
    Path("sounds/cut.wav").write_bytes(b"RIFF")
    for index in range(2):
        noise = np.random.default_rng(index).normal(size=(11_025 * (index + 1), 2)) / 10
        pytest.importorskip("soundfile").write(f"sounds/{index}.flac", noise, 22_050)


def test_whisper_is_calibrated_on_recordings_and_its_own_transcripts(run, monkeypatch):
    monkeypatch.setenv("FXQUANT_GRAPHS", "0")
    recordings()
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=32,
        d_model=16,
        max_source_positions=50,
        max_target_positions=16,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained("whisper")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("whisper")
    result = run("quantize hf:whisper --data sounds -o net.fxq --min-sqnr 20")
    assert (result["keeps_class"], result["calibration_samples"], result["int8_share"]) == (True, 2, 1)
    assert "cut.wav" in run.errors
    loaded = fxquant.load("net.fxq", into=transformers.WhisperForConditionalGeneration(config))
    assert loaded.generate(torch.zeros(1, 80, 100), max_new_tokens=2).dim() == 2
