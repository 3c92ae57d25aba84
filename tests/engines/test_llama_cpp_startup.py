"""The dry run of llama.cpp, with the real program."""

import sys

import pytest

import doctor
from doctor.engines.common.ggml_startup import course
from doctor.engines.common.ggml_startup.complaints import OF_THE_LIBRARY, first_complaint
from doctor.engines.common.ggml_startup.copies import Copies
from doctor.facts import GIB
from doctor.facts.machine import Ram
from doctor.models.ggml_types import TENSOR_TYPES
from tests.support import checkpoints, ggufs
from tests.support.deploys import cli_report
from tests.support.ggufs import LARGE, SMALL, needs_llama

pytestmark = [needs_llama, pytest.mark.live, pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")]


def dry_run(*arguments):
    command = ["llama-server", *map(str, arguments)]
    report = doctor.check(command=command, depth="dry-run", device="cpu", ignore=["memory.ram"])
    return report.facts.dry_runs[0]


def refusal(*arguments):
    run = dry_run(*arguments)
    assert run.failure, run
    return run.failure.cause, run.failure.evidence[0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return ggufs.loadable(tmp_path_factory.mktemp("small") / "small.gguf")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return ggufs.loadable(tmp_path_factory.mktemp("large") / "large.gguf", LARGE)


def test_a_large_model_answers_with_a_projector_a_draft_and_an_adapter(large, small, tmp_path):
    projector = ggufs.projector(tmp_path / "mmproj.gguf", LARGE["hidden"])
    adapter = ggufs.adapter(tmp_path / "lora.gguf", LARGE["layers"], LARGE["hidden"])
    flags = ("--mmproj", projector, "-md", small, "--lora", adapter, "-ctk", "q8_0", "--api-key", "secret", "--mlock")
    run = dry_run("-m", large, *flags)
    assert (run.outcome, run.stage) == ("starts", "request")
    assert "1 of the model's 40 layers" in " ".join(run.gaps)


def test_a_projector_that_the_build_does_not_know_is_refused(large, tmp_path):
    projector = ggufs.projector(tmp_path / "mmproj.gguf", LARGE["hidden"], "future")
    assert refusal("-m", large, "--mmproj", projector) == (
        "model.architecture",
        "llama.cpp says: unknown projector type: future",
    )


def test_the_projector_that_a_repository_brings_is_loaded_unless_it_is_turned_off(hub, tmp_path):
    hub.repos["acme/sees"] = folder = tmp_path / "sees"
    folder.mkdir()
    ggufs.loadable(folder / "sees-Q8_0.gguf")
    ggufs.projector(folder / "mmproj-F32.gguf", SMALL["hidden"])
    ggufs.projector(folder / "mmproj-Q8_0.gguf", 2 * SMALL["hidden"])
    command = ("--depth", "dry-run", "--", "llama-server", "-hf", "acme/sees:Q8_0")
    assert cli_report(*command, env=hub.env)[1]["root_cause"] == "model.files"
    assert cli_report(*command, "--no-mmproj", env=hub.env)[0] == 0


def test_a_tensor_is_missed_in_a_layer_that_the_miniature_lacks(tmp_path):
    model = ggufs.renamed(ggufs.loadable(tmp_path / "m.gguf", LARGE), b"blk.38.ffn_up", b"blk.38.ffn_xx")
    cause, words = refusal("-m", model)
    assert cause == "model.files" and "blk.38.ffn_up" in words


def test_a_broken_draft_is_refused_beside_a_miniature(large, tmp_path):
    draft = ggufs.renamed(ggufs.loadable(tmp_path / "draft.gguf"), b"blk.1.ffn_up", b"blk.1.ffn_xx")
    assert "draft model: missing tensor" in refusal("-m", large, "-md", draft)[1]


def test_an_adapter_for_another_model_is_refused(large, tmp_path):
    failure = dry_run("-m", large, "--lora", ggufs.adapter(tmp_path / "lora.gguf", 2, SMALL["hidden"])).failure
    assert failure.cause == "model.files" and "incorrect shape" in failure.evidence[0]
    assert failure.fix.starts and "--lora" not in failure.fix.command


def test_a_context_that_cannot_be_made_is_refused(large):
    cause, words = refusal("-m", large, "-np", 300)
    assert cause == "engine.flags" and "n_seq_max" in words


@pytest.mark.parametrize(
    ("template", "outcome"),
    [
        ("{% for each in messages %}{{ each.content }}{% endfor %}", "starts"),
        (
            "{% for each in messages %}{{ raise_exception('No') if each.content == 'Hi' else each.content }}{% endfor %}",
            "refused",
        ),
        ("{% for each in messages %}", "refused"),
    ],
)
def test_the_models_own_chat_template_is_applied(tmp_path, template, outcome):
    assert dry_run("-m", ggufs.loadable(tmp_path / "m.gguf", template=template)).outcome == outcome


def test_a_70b_model_takes_little_ram(tmp_path):
    model = ggufs.loadable(tmp_path / "m.gguf", checkpoints.LLAMA_70B)
    program = FailingProgram("")
    course.answer_of(program, Copies(model=(model,)), tmp_path)
    assert model.stat().st_size > 60 * GIB and program.served[0].bytes < GIB
    assert dry_run("-m", model).stage == "request"


class FailingProgram:
    name, types = "It", TENSOR_TYPES

    def __init__(self, log):
        self.log, self.served = log, []

    def read_headers(self, copies):
        return course.Ending(got_through=True)

    def serve(self, copies):
        self.served.append(copies)
        return course.Ending(complaint=first_complaint(self.log, OF_THE_LIBRARY))


@pytest.mark.parametrize(
    ("log", "of_small", "of_large"),
    [
        ("error loading model: missing tensor 'blk.0.attn_q_a.weight'", "refused", "unknown"),
        ("llama_init_from_model: V cache quantization requires flash_attn", "refused", "refused"),
        ("alloc_tensor_range: failed to allocate CPU buffer\nllama_init_from_model: failed", "unknown", "unknown"),
        ("llama-sampler.cpp:12: GGML_ASSERT(sum > 0) failed", "unknown", "unknown"),
    ],
)
def test_what_the_copy_or_this_machine_may_have_caused_is_no_refusal(small, large, tmp_path, log, of_small, of_large):
    answers = (course.answer_of(FailingProgram(log), Copies(model=(each,)), tmp_path) for each in (small, large))
    assert [answer["outcome"] for answer in answers] == [of_small, of_large]


def test_nothing_is_loaded_on_a_machine_that_is_short_of_ram(small, tmp_path, monkeypatch):
    monkeypatch.setattr(course, "observe_ram", lambda root: Ram(total_bytes=GIB, available_bytes=GIB // 2))
    program = FailingProgram("")
    assert "lacks the RAM" in course.answer_of(program, Copies(model=(small,)), tmp_path)["reason"]
    assert program.served == []
