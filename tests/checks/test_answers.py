"""How answers are judged: real models with planted faults, and stand-ins for the models that are too large to run."""

import json
import shlex

import pytest
from msgspec.structs import replace

import doctor
from doctor.facts.runs import Copying, Likelihood, Sample, Warmup
from doctor.pipeline.fixes.trials import run_trials
from doctor.pipeline.plugins import load_checks
from doctor.progress import Progress
from doctor.runners.server.started import start_and_question
from doctor.target import Target
from kernels_probe.warmup.prompts import SEQUENCES
from tests.support import checkpoints, ggufs
from tests.support.deploys import SMOL, cli, cli_report, engine_stack, facts_of, judge_facts, judged, machine
from tests.support.ggufs import needs_llama
from tests.support.misbehaving import raw
from tests.support.standin_server import Server, sound_answer

QUESTION = "What is the capital of France?"


def plant(kind, folder):
    from tests.support.planted import planted

    return planted(kind, folder)


@pytest.mark.live
@pytest.mark.parametrize(
    ("kind", "says"),
    [
        ("rotary layout", "cannot go on with a list"),
        ("other tokenizer", "neither the days of the week"),
        ("template drops", "drops the user's message"),
    ],
)
def test_a_model_that_loads_and_answers_fluent_nonsense_fails(tmp_path, kind, says):
    result = judged(doctor.check(plant(kind, tmp_path), device="cpu", dtype="float32", attention="eager"))
    assert (result.root_cause, says in result.text("warmup.output")) == ("warmup.output", True), result.findings


@needs_llama
@pytest.mark.live
def test_a_server_that_scores_no_prompt_is_judged_all_the_same(tmp_path):
    model = ggufs.smol(tmp_path / "m.gguf", folder=plant("rope_theta 100", tmp_path / "model"))
    result = judged(doctor.check(command=["llama-server", "-m", model, "-ngl", "0", "-t", "1"]))
    assert "cannot go on with a list" in result.text("warmup.output")


@pytest.mark.live
def test_the_users_own_prompts_are_asked_and_replayed(tmp_path):
    asked = ("--prompt", QUESTION, "--expect", "paris", "--prompt", f"Well, {QUESTION}", "--expect", "Oslo, Norway")
    settings = ("--device", "cpu", "--dtype", "float32", "--attention", "eager", "--max-total-tokens", "96")
    code, report = cli_report("--model-id", SMOL, *settings, *asked, "-o", tmp_path / "ticket.json")
    outputs = [(each["subject"], each["status"]) for each in report["findings"] if each["id"] == "warmup.output"]
    assert (code, outputs[-2:]) == (1, [("prompt 1", "pass"), ("prompt 2", "fail")])
    assert [each["copies"] for each in report["warmup"]["copying"]] == [True]
    assert cli("check", "--replay", tmp_path / "ticket.json").returncode == 1
    assert cli("check", "--replay", tmp_path / "ticket.json", "--ignore", "warmup.output:prompt 2").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--prompt caf\udce9", "take UTF-8"),
        ("--expect Paris", "--expect needs --prompt"),
        ("--prompt a --prompt b --expect c", "in pairs"),
        ("--prompt a --expect ' '", "--expect"),
        ("--prompt a --gpu L4", "ends at depth static"),
    ],
)
def test_a_prompt_that_could_not_be_judged_is_refused(tiny, arguments, says):
    done = cli("check", "--model-id", tiny, *shlex.split(arguments))
    assert (done.returncode, says in done.stderr) == (2, True), done.stderr


def asked(say, **settings):
    with Server() as server:
        server.say = say
        return judged(doctor.check(url=server.url, **settings))


def reasoner(thinks_for, apart):
    """Reasons about France for that many tokens, in the same words for every prompt."""

    def say(prompt, tokens):
        thought = " ".join("Okay, so the user asks, maybe about Oslo. Let me see" for _ in range(999)).split()
        reasoning, answer = (
            " ".join(thought[: min(tokens, thinks_for)]),
            sound_answer(prompt) if tokens > thinks_for else "",
        )
        if apart:
            return {"reasoning_content": reasoning, "content": answer}
        return f"<think>{reasoning}" + (f"</think>{answer}" if answer else "")

    return say


@pytest.mark.parametrize("apart", [True, False])
def test_a_model_that_reasons_gets_room_and_only_its_answer_counts(apart):
    assert asked(reasoner(300, apart), prompt=QUESTION, expect="Paris").verdict == "pass"
    assert asked(reasoner(300, apart), prompt=QUESTION, expect="Oslo").verdict == "fail"


def test_a_model_that_never_stops_reasoning_leaves_the_users_prompt_open():
    def say(prompt, tokens):
        return reasoner(9999, False)(prompt, tokens) if "riddle" in prompt else sound_answer(prompt)

    assert asked(say, prompt="A riddle", expect="Oslo").verdict == "incomplete"


def test_a_server_that_repeats_one_phrase_fails():
    assert asked(lambda *_: "You are a user of the service, and so am I.").root_cause == "warmup.output"


def test_a_guard_model_may_give_one_verdict_to_every_question(llama_8b):
    def status(text, tokens):
        samples = tuple(
            Sample(prompt="?", text=text, tokens=tokens, distinct_tokens=tokens, prompt_tokens=n) for n in (9, 12, 20)
        )
        return output_status(llama_8b, ("across", True), samples=samples, through_chat=True, answers_are_alike=True)

    assert [status("safe", 2), status("Safety: Safe\nCategories: None", 7), status("neutral", 1)] == [{"pass"}] * 3
    assert [status("You are a user", 4), status("Paris is the answer to that", 7)] == [{"fail"}] * 2


def behind_plain_text(chat, **settings):
    """Asks a server whose completions are sound, and whose chat gives `chat(prompt, tokens)` as its whole reply."""

    def reply(path, body):
        if not body:
            return None
        request = json.loads(body)
        if "chat" in path:
            return raw(200, json.dumps(chat(request["messages"][0]["content"], request["max_tokens"])).encode())
        prompt = request["prompt"]
        choice = {"text": f" {SEQUENCES[prompt]}" if prompt in SEQUENCES else sound_answer(prompt)}
        return raw(200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": len(prompt) // 4}}).encode())

    with Server() as server:
        server.instead = reply
        return doctor.check(url=server.url, **settings)


def said(text, ended_by="stop", **usage):
    return {"choices": [{"message": {"content": text}, "finish_reason": ended_by}], "usage": usage}


def test_a_broken_chat_shows_though_its_answers_vary_and_plain_text_is_sound():
    dropped = behind_plain_text(lambda prompt, _: said(f"Hello there, number {len(prompt)}!", prompt_tokens=10))
    assert (dropped.verdict, "drops the user's message" in judged(dropped).text("warmup.output")) == ("fail", True)
    assert behind_plain_text(lambda prompt, _: said(f"the of wq {len(prompt)} zzt")).verdict == "warn"


def test_a_model_made_for_one_task_passes_by_the_users_own_prompt():
    def translate(prompt, _):
        return said("Bonjour, tout le monde" if "Hello" in prompt else f"Voici {len(prompt)} lettres")

    assert behind_plain_text(translate, prompt="Hello, world", expect="bonjour").verdict == "pass"


@pytest.mark.parametrize(("thinks_for", "verdict"), [(200, "pass"), (9999, "incomplete")])
def test_hidden_reasoning_is_not_taken_for_nan(thinks_for, verdict):
    def chat(prompt, tokens):
        return said(sound_answer(prompt)) if tokens > thinks_for else said(None, "length")

    assert behind_plain_text(chat, repeat=3).verdict == verdict


@pytest.mark.parametrize(
    ("answer", "expected", "verdict"),
    [
        (said("That is unsafe."), "safe", "fail"),
        (said("It is 142."), "42", "fail"),
        (said("It\u2019s the **Cafe\u0301** here"), "it's the caf\u00e9", "pass"),
        (said("\u9996\u90fd\u662f\u5df4\u9ece\u5e02"), "\u5df4\u9ece", "pass"),
        (said("First, let us see", "length"), "42", "incomplete"),
    ],
)
def test_what_an_answer_holds(answer, expected, verdict):
    def chat(prompt, _):
        return answer if prompt == "Mine" else said(sound_answer(prompt))

    assert behind_plain_text(chat, prompt="Mine", expect=expected).verdict == verdict


def test_a_count_of_tokens_that_never_grows_does_not_blow_up_the_long_prompt():
    result = behind_plain_text(lambda prompt, _: said(sound_answer(prompt), prompt_tokens=1), max_total_tokens=4096)
    assert result.verdict == "pass"
    assert 2000 < max(each.prompt_tokens for each in result.warmup.copying) < 4096


def test_a_limit_on_requests_is_waited_out_or_leaves_the_verdict_open():
    def verdict(refuses):
        with Server() as server:
            server.instead = lambda path, body: refuses(body) if body else None
            return doctor.check(url=server.url).verdict

    waits = iter([b"HTTP/1.0 429 Busy\r\nRetry-After: 0\r\n\r\n"] * 3)
    assert verdict(lambda _: next(waits, None)) == "pass"
    assert verdict(lambda body: raw(429, b"Slow down") if b"The list" in body else None) == "incomplete"


def test_a_running_server_is_asked_at_the_users_length_though_it_states_a_lower_one():
    def reply(path, body):
        if path == "/v1/models":
            return raw(200, json.dumps({"data": [{"id": "served", "max_model_len": 2048}]}).encode())
        return raw(400, b"The prompt is too long") if len(body) > 4 * 2048 else None

    with Server() as server:
        server.instead = reply
        verdicts = [doctor.check(url=server.url, max_total_tokens=length).verdict for length in (2048, 8192)]
    assert verdicts == ["pass", "incomplete"]


def test_a_configs_prompt_waits_for_a_call_that_warms_up(tiny, tmp_path):
    (tmp_path / "llmdoctor.toml").write_text('prompt = "Hi"\nexpect = "Hello"\n')
    report = doctor.check(tiny, config=tmp_path / "llmdoctor.toml", device="cpu", depth="static")
    assert (report.request.prompt, report.request.expect) == ((), ())


def test_a_chat_that_is_refused_fails_unless_the_model_has_no_template():
    def verdict(refusal):
        with Server("tgi") as server:
            server.instead = lambda path, _: raw(400, refusal) if "chat" in path else None
            return doctor.check(url=server.url).verdict

    assert [verdict(b"Roles must alternate"), verdict(b"Template error: Template not found")] == ["fail", "pass"]


def test_a_prompt_cannot_be_put_to_an_embedder():
    with Server("embedder") as server:
        assert doctor.check(url=server.url, prompt=QUESTION, expect="Paris").verdict == "incomplete"


def test_an_embedder_that_gives_every_text_the_same_direction_fails():
    with Server("embedder") as server:
        same = json.dumps({"data": [{"embedding": [0.6, 0.8]}]}).encode()
        server.instead = lambda path, _: raw(200, same) if "embeddings" in path else None
        assert "same embedding" in judged(doctor.check(url=server.url)).text("warmup.output")


def output_status(model, *copying, **measured):
    tests = tuple(Copying(place=place, copies=copies, words=8 * copies) for place, copies in copying)
    facts = replace(facts_of(machine(), model, device="cpu"), warmup=Warmup(copying=tests, **measured))
    return judge_facts(facts, "warmup").statuses("warmup.output")


def test_a_chat_model_that_scores_plain_text_like_chance_passes_if_it_copies(llama_8b):
    gemma = Likelihood(loss=10.55, chance=12.48)
    assert output_status(llama_8b, ("across", True), likelihood=gemma, knows_facts=True) == {"pass"}
    assert output_status(llama_8b, ("across", False), ("beside", False), likelihood=gemma) == {"fail"}


def test_a_model_that_counts_but_knows_no_word_fails_only_if_it_predicts_like_chance(llama_8b):
    counts = {"knows_facts": False, "only_counts": True}
    assert output_status(llama_8b, ("across", True), likelihood=Likelihood(loss=10.0, chance=10.8), **counts) == {
        "fail"
    }
    assert output_status(llama_8b, ("across", True), likelihood=Likelihood(loss=5.0, chance=10.8), **counts) == {"warn"}


@pytest.mark.parametrize(("text", "status"), [(f"\n{QUESTION}\n\nThe capital", "warn"), ("It is Paris.", "pass")])
def test_a_question_that_is_asked_back_is_a_warning(llama_8b, text, status):
    samples = (Sample(prompt=QUESTION, text=text, tokens=12, distinct_tokens=9),)
    assert output_status(llama_8b, ("across", True), samples=samples, through_chat=True) == {status}


def test_forgetting_counts_only_against_a_model_that_should_remember(llama_8b, tmp_path):
    windowed = checkpoints.llama(tmp_path, checkpoints.LLAMA_8B, model_type="mistral", sliding_window=128)
    near_only = (("across", False), ("beside", True))
    far = (("across", True), ("across-context", False))
    assert [output_status(model, *near_only) for model in (llama_8b, windowed)] == [{"fail"}, {"pass"}]
    assert [output_status(model, *far, ("beside-at-end", True)) for model in (llama_8b, windowed)] == [
        {"pass", "skip"},
        {"pass"},
    ]
    assert output_status(windowed, *far, ("beside-at-end", False)) == {"fail"}


def test_a_model_too_small_to_copy_is_not_failed_for_that(tiny):
    assert output_status(tiny, ("across", False), ("beside", False)) == {"warn"}


@pytest.mark.parametrize(
    ("engine", "version", "tried"), [("vllm", "0.35.0", "TRITON_ATTN"), ("sglang", "1.0.1", "triton")]
)
def test_a_trial_uses_only_a_kernel_that_the_engine_has(llama_8b, engine, version, tried):
    broken = Warmup(copying=(Copying(place="across", copies=False),))
    facts = replace(facts_of(machine("H100"), llama_8b, engine_stack(engine, version), engine=engine), warmup=broken)
    trials = run_trials(facts, judge_facts(facts, "warmup").findings, load_checks(), lambda _: broken)
    assert [each.change for each in trials if "attention" in each.change] == [f"--attention-backend {tried}"]


@pytest.mark.parametrize(
    ("engine", "command"),
    [
        ("vllm", "vllm serve M --headless"),
        ("sglang", "python -m sglang.launch_server --model M --disaggregation-mode decode"),
    ],
)
def test_a_part_of_a_server_that_takes_no_prompts_is_not_waited_for(tiny, engine, command):
    facts = facts_of(machine("L4"), None, engine_stack(engine, "1.0.1"), command=command.replace(" M ", f" {tiny} "))
    failure = start_and_question(facts, Target.here(), 600, Progress()).failure
    assert (failure.inconclusive, "answers no prompt by itself" in failure.summary) == (True, True)
