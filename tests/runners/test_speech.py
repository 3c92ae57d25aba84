"""Real speech models, on the CPU."""

import shutil

import pytest

import doctor
from tests.support.deploys import judged

pytestmark = pytest.mark.live

WHISPER = "openai/whisper-tiny"


def altered_whisper(folder, change):
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    shutil.copytree(snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"]), folder)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_whisper_is_warmed_up():
    report = doctor.check(WHISPER, device="cpu")
    assert (report.verdict, report.warmup.used.model_class) == ("pass", "WhisperForConditionalGeneration")
    assert any("accuracy of its transcripts" in line for line in report.not_checked)


def test_a_nan_in_its_encoder_is_located(tmp_path):
    name = "model.encoder.layers.2.fc1.weight"
    folder = altered_whisper(tmp_path / "m", lambda weights: weights[name][3].fill_(float("nan")))
    result = judged(doctor.check(folder, device="cpu"))
    assert (result.root_cause, f"The weight {name}" in result.text("warmup.output")) == ("warmup.output", True)


def test_a_scrambled_decoder_does_not_pass(tmp_path):
    def reverse_rows(weights):
        weights.update({name: each.flip(0) for name, each in weights.items() if "decoder.layers" in name})

    result = judged(doctor.check(altered_whisper(tmp_path / "m", reverse_rows), device="cpu"))
    assert "predicts plain English poorly" in result.text("warmup.output")


def test_a_ctc_model_is_warmed_up():
    report = doctor.check("facebook/wav2vec2-base-960h", device="cpu")
    assert (report.root_cause, report.warmup.used.model_class) == (None, "Wav2Vec2ForCTC"), report.findings
