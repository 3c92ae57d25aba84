"""What explain makes of errors that no signature knows, and of harmless ones."""

import json
import re
import subprocess
import sys
import textwrap
from typing import get_args

import pytest

from doctor.diagnosis.passages import BLOCK
from doctor.diagnosis.subjects import subjects
from doctor.diagnosis.tables import broken_logs, knowledge
from doctor.facts.finding import CheckId
from tests.diagnosis.test_logs import FORMS, READY, START, read
from tests.support.deploys import cli

LOADING = "INFO 03-04 10:00:03 [runner.py:4] Starting to load model acme/big...\n"
LOADED = "INFO 03-04 10:00:04 [runner.py:5] Model loading took 14.0 GiB\n"
STATS = "INFO 03-04 10:00:20 [loggers.py:1] Avg prompt throughput: 0.0 tokens/s\n"
STOPPING = "INFO 03-04 10:00:30 [launcher.py:9] Shutting down FastAPI HTTP server.\n"
DIED = "RuntimeError: Engine core initialization failed. See root cause above.\n"
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
PREFIXES = {
    "worker": "(Worker_TP1 pid=7) ERROR 03-04 10:00:09 [executor.py:7] ",
    "rank": "[rank3]: ",
    "syslog colours": "#033[1;36m(Worker pid=9)#033[0;0m ",
    "pod": "[pod/llm-0/server] 2026-03-04T10:00:01.123456789Z ",
    "unheard of": "3: 2026-03-04 10:00:01,5 - launcher - INFO - ",
}
CARRIERS = FORMS | {name: lambda log, prefix=prefix: textwrap.indent(log, prefix) for name, prefix in PREFIXES.items()}


def traceback(exception, *frames, statement="step()"):
    rows = ["Traceback (most recent call last):"]
    for frame in frames or ["acme/core.py run"]:
        path, function = frame.split()
        rows += [f'  File "/env/lib/python3.12/site-packages/{path}", line 7, in {function}', f"    {statement}"]
    return "\n".join([*rows, exception]) + "\n"


def answer(status, request="POST /v1/chat/completions"):
    reason = {200: "OK", 400: "Bad Request", 500: "Internal Server Error", 503: "Service Unavailable"}[status]
    return f'INFO:     10.0.0.1:5 - "{request} HTTP/1.1" {status} {reason}\n'


def said(reading):
    return repr(reading.failure)


@pytest.mark.parametrize(
    ("line", "cause", "advice"),
    [
        ("OSError: [Errno 98] Address already in use", "engine.flags", "port"),
        ("Error: listen tcp 127.0.0.1:9: bind: address already in use", "engine.flags", "port"),
        ("KeyError: 'getpwuid(): uid not found: 4242'", "warmup.run", "passwd"),
        ("PermissionError: [Errno 13] Permission denied: '/.cache'", "warmup.run", "writable"),
        ("OSError: [Errno 24] Too many open files", "warmup.run", "ulimit"),
        ("exec /usr/bin/python3: exec format error", "engine.packages", "architecture"),
        ('"acme": executable file not found in $PATH', "engine.packages", "PATH"),
        ("ValueError: Unrecognized configuration class Acme for this kind of AutoModel", "model.architecture", "card"),
        ("ssl.SSLCertVerificationError: certificate verify failed", "model.access", "certificates"),
        ("AssertionError: got <Response [502]> from itself", "warmup.run", "no_proxy"),
        ("torch.distributed.DistStoreError: waited for 3 of 8 ranks", "cluster.network", "GLOO_SOCKET_IFNAME"),
        ("TypeError: plan() got an unexpected keyword argument 'mask'", "engine.packages", "pip check"),
        ("RuntimeError: the version of acme-ops does not match that of acme", "engine.packages", "pip check"),
        ("AttributeError: 'AcmeConfig' object has no attribute 'window'", "model.architecture", "transformers"),
        ("triton.runtime.errors.OutOfResources: shared memory, 131072 needed", "gpu.kernels", "back end"),
        ("KeyError: 'layers.3.mlp.up_proj.weight_scale'", "quant.checkpoint", "checkpoint"),
        ("KeyError: 'layers.3.mlp.up_proj.weight'", "model.files", "publisher"),
        ("NotImplementedError: Prefix caching does not work for this model", "engine.flags", "turned off"),
        ("Error: this needs more system memory than there is", "memory.ram", "limit"),
    ],
)
def test_the_words_of_an_error_give_its_subject(line, cause, advice):
    reading = read(f"{START}{line}\n{DIED}")
    assert (reading.outcome, reading.failure.cause, reading.confidence) == ("symptom", cause, "medium")
    assert advice in reading.failure.fix.text
    assert reading.misleading == (DIED.strip(),)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (["acme/hub.py <module>", "tinyops/spec.py __init__"], "engine.packages"),
        (["acme/api_server.py <module>", "acme/core.py run"], "warmup.run"),
        (["acme/models/big.py load_weights", "torch/nn/module.py apply"], "model.files"),
        (["acme/runner.py load_model", "acme/models/big.py __init__"], "model.architecture"),
        (["acme/runner.py load_model", "acme/layers/quantization/a.py create_weights"], "quant.supported"),
        (["acme/runner.py profile_run", "triton/compiler/compiler.py compile"], "triton.toolchain"),
        (["acme/runner.py profile_run", "acme/attention/backends/a.py forward"], "attention.supported"),
        (["acme/runner.py init_device", "torch/distributed/a.py barrier"], "gpu.peers"),
        (["acme/core.py get_tokenizer", "sentencepiece/a.py Load"], "model.files"),
        (["acme/config/cache.py __post_init__"], "engine.flags"),
    ],
)
def test_the_same_words_are_filed_by_where_they_were_raised(frames, cause):
    reading = read(START + traceback("acme.Oddity: something odd", *frames) + DIED)
    assert reading.failure.cause == cause
    assert f"Raised at {frames[-1].split()[0]}:7" in said(reading)


def test_a_missing_distribution_is_named_though_a_sentence_stands_for_its_name():
    log = "PackageNotFoundError: No package metadata was found for The 'acme>=1' distribution\n"
    assert read(log).failure.subject == "acme"


def test_a_package_that_breaks_on_import_is_named():
    assert read(traceback("ValueError: odd", "acme/hub.py <module>", "tinyops/a.py f")).failure.subject == "tinyops"


@pytest.mark.parametrize(
    ("before", "cause", "doing"),
    [
        (LOADING, "model.files", "loading the model"),
        (LOADED, "warmup.run", "first time"),
        (READY, "warmup.run", "serving"),
    ],
)
def test_with_nothing_else_the_stage_decides_and_confidence_is_low(before, cause, doing):
    reading = read(f"{START}{before}IndexError: list index out of range\n")
    assert (reading.failure.cause, reading.confidence, doing in said(reading)) == (cause, "low", True)


def test_the_names_of_folders_and_models_are_no_subject():
    reading = read("RuntimeError: something odd in /models/lora/Big-AWQ or acme/Big-FP8\n")
    assert (reading.failure.cause, reading.confidence, reading.grounds) == ("warmup.run", "low", ())


def test_a_bare_assertion_is_read_from_its_statement():
    log = traceback("AssertionError", "acme/models/big.py __init__", statement="assert heads % tp_size == 0")
    assert read(log).failure.cause == "parallel.shape"


def test_a_validation_error_is_read_from_the_line_below_and_not_from_its_dump():
    log = "pydantic.ValidationError: 1 validation error for Config\n  Value error, rope is odd [type=value_error, input={'lora': 1}]\n"
    assert read(log).failure.cause == "model.files"


@pytest.mark.parametrize("carrier", CARRIERS)
def test_reasoning_does_not_depend_on_how_the_log_was_carried(carrier):
    reading = read(CARRIERS[carrier](traceback("KeyError: 'odd'", "acme/a.py load_weights") + DIED))
    assert (reading.failure.cause, reading.innermost) == ("model.files", "KeyError: 'odd'")


def test_the_frames_of_another_worker_are_not_taken():
    mine = textwrap.indent(traceback("KeyError: 'odd'", "acme/a.py load_weights"), "[rank0]: ").splitlines(True)
    other = '[rank1]:   File "/env/site-packages/triton/a.py", line 1, in compile\n'
    assert read("".join([*mine[:-1], other, mine[-1]])).failure.cause == "model.files"


def test_the_backslashes_of_a_windows_path_are_no_escapes():
    frame = r'  File "C:\env\Lib\site-packages\triton\runtime\a.py", line 1, in run'
    assert read(f"{frame}\n    step()\nValueError: odd\n").failure.cause == "triton.toolchain"


@pytest.mark.parametrize("short_by", range(0, 400, 57))
def test_a_traceback_keeps_its_frames_across_passages(short_by):
    noise = "x" * 99 + "\n"
    log = (
        noise * (BLOCK // 100 - 4)
        + " " * short_by
        + "\n"
        + traceback("acme.Oddity: odd", "a/b.py load_weights", "torch/c.py f")
    )
    assert read(log + noise * 50).failure.cause == "model.files"


@pytest.mark.parametrize("rows_after", range(16))
def test_a_traceback_is_read_wherever_the_end_of_the_log_falls(rows_after):
    log = READY + answer(200) + traceback("acme.Oddity: odd", "a/b.py load_weights") + "bye\n" * rows_after
    assert read(log).innermost == "acme.Oddity: odd"


def test_a_traceback_that_is_cut_short_is_a_failure_of_its_stage():
    reading = read(START + traceback("", "acme/models/big.py load_weights"))
    assert (reading.failure.cause, reading.confidence) == ("model.files", "low")
    assert "rest of the log" in reading.failure.fix.text


@pytest.mark.parametrize("inner_first", [True, False])
def test_the_error_of_a_child_process_is_the_innermost(inner_first):
    outer = traceback("subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 1.")
    inner = traceback("ZeroDivisionError: division by zero")
    reading = read(inner + outer if inner_first else outer + inner)
    assert reading.innermost == "ZeroDivisionError: division by zero"
    assert "CalledProcessError" in reading.misleading[0]


def test_a_lookup_that_was_caught_is_explained_by_the_error_around_it():
    reading = read(traceback("KeyError: 'odd'") + CHAINED + traceback("ValueError: no tool parser is called odd"))
    assert (reading.failure.cause, reading.innermost) == ("engine.flags", "KeyError: 'odd'")


@pytest.mark.parametrize(
    "harmless",
    [
        traceback("TimeoutError: the statistics could not be sent") + LOADING,
        "ERROR 03-04 10:00:02 [fa.py:5] Cannot use FA version 2 on this device\n" + STATS,
        "a.py:8: RuntimeWarning: Failed to read commit hash:\n  No module named 'acme._version'\n" + STATS,
    ],
)
def test_an_error_that_the_start_outlived_does_not_take_the_blame(harmless):
    assert read(START + harmless + traceback("KeyError: 'layers.0.mlp.weight'")).failure.cause == "model.files"


@pytest.mark.parametrize(
    ("ending", "quoted"),
    [
        (
            "ERROR:    [Errno 98] cannot bind on address ('::', 80)\nINFO:     Application shutdown complete.\n",
            "Errno 98",
        ),
        ("LLVM ERROR: no layout for this tile\n", "no layout"),
        ("thread 'worker' panicked at src/queue.rs:1:5:\nthe queue is gone\n", "the queue is gone"),
        ("terminate called after throwing an instance of 'std::logic_error'\n  what():  odd state\n", "odd state"),
        ("panic: runtime error: index out of range [3]\n\ngoroutine 7 [running]:\n", "index out of range"),
        ("/src/ggml.c:12: GGML_ASSERT(rows > 0) failed\n", "rows > 0"),
        ("python: a.cpp:3: void f(): Assertion `size == 0' failed.\n", "size == 0"),
        ("free(): invalid pointer\n", "invalid pointer"),
        ('time=2026-03-04T10:00:01Z level=ERROR source=a.go:1 msg="the runner is gone"\n', "runner is gone"),
        ('{"level":"ERROR","message":"the shard is gone","target":"a"}\n', "shard is gone"),
        ("[2026-03-04 10:05:01 TP0] Watchdog timeout after 300 s\n", "Watchdog"),
        (answer(500) * 50, "500"),
        (answer(500) * 50 + answer(200, "GET /health"), "500"),
        (answer(503, "GET /health"), "503"),
        (traceback("_queue.Empty"), "Empty"),
    ],
)
@pytest.mark.parametrize("carrier", ["plain", "compose", "cri", "rank"])
def test_a_log_that_ends_in_an_error_is_never_healthy(ending, quoted, carrier):
    well = START + READY + answer(200) * 20
    reading = read(CARRIERS[carrier](well + ending))
    assert (reading.outcome, quoted in said(reading)) == ("symptom", True)
    assert read(CARRIERS[carrier](well)).outcome == "healthy"


@pytest.mark.parametrize(
    "ending",
    [
        answer(500) * 2 + answer(200),
        answer(503, "GET /health") * 50 + answer(200, "GET /health"),
        traceback("ValueError: At most one image is allowed") + answer(400),
        textwrap.indent(
            "Error in preprocessing\n" + traceback("ValueError: The maximum context length is 9"), PREFIXES["worker"]
        ),
        "".join(f"ERROR 03-04 10:00:{n} [metrics.py:7] the exporter is slow\n" for n in range(10, 50)) + STATS,
        "Exception in thread Thread-1:\n" + traceback("OSError: no route") + STATS,
        "Exception ignored in: <function A.__del__>\n"
        + traceback("AttributeError: 'NoneType' object has no attribute 'a'"),
        textwrap.indent(traceback("OSError: odd"), "WARNING 03-04 10:00:09 [a.py:7] "),
        "WARNING 03-04 10:00:09 [a.py:7] the tuning failed, so defaults are used\n",
        "INFO 03-04 10:00:09 [a.py:7] Received request 1: prompt: 'why LLVM ERROR: odd, and panic: this?'\n",
        STOPPING + traceback("RuntimeError: Event loop is closed"),
        traceback("asyncio.exceptions.CancelledError") + CHAINED + traceback("KeyboardInterrupt"),
        "Failed requests: 0\nexited with exit code 0\n",
        "I thought that it failed to start, but it is only slow.\n",
    ],
)
def test_harmless_errors_and_a_clean_shutdown_stay_healthy(ending):
    assert read(START + READY + ending).outcome == "healthy"


@pytest.mark.parametrize("before", [0, 20_000])
@pytest.mark.parametrize(
    ("errors", "cause", "counts"),
    [
        (answer(500) * 200, "warmup.run", (200, 0)),
        (traceback("torch.OutOfMemoryError: CUDA out of memory.") * 200, "memory.vram", (0, 200)),
        ((traceback("KeyError: 'a'") + CHAINED + traceback("OSError: Too many open files") + answer(500)) * 200, "warmup.run", (200, 0)),
    ],
    ids=["replies", "tracebacks", "chains"],
)  # fmt: skip
def test_one_success_does_not_make_up_for_many_errors(before, errors, cause, counts):
    reading = read(START + READY + answer(200) * before + errors + answer(200))
    assert (reading.failure.cause, reading.requests.served) == (cause, before + 1)
    assert (reading.requests.failed, reading.requests.tracebacks) == counts


@pytest.mark.parametrize(
    "traffic",
    [
        answer(500) * 50 + answer(200) * 2000,
        (answer(200) * 100 + answer(500)) * 20 + answer(200),
        (traceback("ValueError: At most one image is allowed") + answer(400)) * 50 + answer(200),
        traceback("ValueError: The maximum context length is 9") * 50 + answer(200),
        answer(500) * 50 + STOPPING + START + READY + answer(200),
    ],
    ids=["recovered", "rare", "refused", "the client's", "restarted"],
)
def test_errors_that_are_past_or_rare_or_the_clients_leave_it_healthy(traffic):
    assert read(START + READY + traffic).outcome == "healthy"


def test_failed_requests_count_where_no_word_marks_them():
    failed, served = (f'[GIN] 2026/03/04 | {status} | 1s | ::1 | POST "/api/chat"\n' for status in (500, 200))
    reading = read((failed + served) * 20)
    assert (reading.outcome, reading.requests.failed) == ("symptom", 20)


def test_the_count_of_errors_is_in_the_report_even_of_a_healthy_server():
    done = cli("explain", "-", input=READY + answer(500) * 2 + answer(200) * 98)
    assert (done.returncode, "2 of 100 requests got a server error" in done.stdout) == (0, True)


def test_a_clients_kind_of_error_counts_when_it_ends_the_program():
    error = "jinja2.TemplateError: this role is not known"
    assert read(READY + traceback(error, "acme/routes.py chat")).outcome == "healthy"
    assert read(traceback(error, "acme/cli.py main", "acme/a.py f")).failure.cause == "engine.flags"


@pytest.mark.parametrize(
    ("chain", "cause", "reason"),
    [
        ("Error: loading the quantized model failed: reading failed: too many open files", "warmup.run", "too many open files"),
        ('Error: Start(Tokenizer("the address is already in use"))', "engine.flags", "the address is already in use"),
        ('level=ERROR msg="the download failed" error="open blob: read-only file system"', "warmup.run", "open blob: read-only file system"),
    ],
)  # fmt: skip
def test_a_chain_of_errors_on_one_line_is_judged_by_its_innermost(chain, cause, reason):
    failure = read(f"{chain}\n").failure
    assert (failure.cause, failure.summary.partition(": ")[2]) == (cause, reason)


def test_a_known_wrapper_gives_way_to_its_known_reason():
    assert read("error: failed to open GGUF file: Cannot allocate memory\n").failure.cause == "memory.ram"


@pytest.mark.parametrize(("shards", "cause"), [(2, "parallel.shape"), (1, "model.files")])
def test_a_weight_of_the_wrong_size_blames_a_split_only_if_there_may_be_one(shards, cause):
    error = traceback("AssertionError: torch.Size([8, 4]) is not torch.Size([6, 4])", "acme/a.py load_weights")
    assert read(START.replace("size': 2", f"size': {shards}") + error).failure.cause == cause


def test_a_native_assertion_is_filed_by_its_source_file():
    assert read("/b/src/models/acme.cpp:7: GGML_ASSERT(a == b) failed\n").failure.cause == "model.architecture"
    assert read("/b/src/other.cpp:7: GGML_ASSERT(a == b) failed\n").failure.cause == "warmup.run"


def test_a_suspect_gets_a_way_to_confirm_it_and_a_known_cause_a_fix():
    suspect, known = (cli("explain", "-", input=f"ValueError: {words}\n").stdout for words in ("odd fp8", "gated repo"))
    assert ("To confirm: " in suspect, "Fix: " in suspect) == (True, False)
    assert ("To confirm: " in known, "Fix: " in known) == (False, True)


def test_a_start_that_is_still_under_way_is_no_failure():
    noise = "E0304 10:00:01.5 12 dnn.cc:83] Unable to register a factory twice\n"
    reading = read(noise + START + LOADING)
    assert (reading.outcome, reading.innermost, reading.stage) == ("unknown", None, "loading")


def test_an_exception_that_a_server_outlives_leaves_the_question_open():
    reading = read(START + READY + traceback("IndexError: odd") + STATS)
    assert (reading.outcome, reading.innermost) == ("unknown", "IndexError: odd")


def test_a_clean_run_does_not_excuse_the_next_in_the_same_log():
    assert read(START + READY + STOPPING + START + "OSError: Address already in use\n").failure.cause == "engine.flags"


def test_a_known_message_is_found_amid_thousands_of_different_errors():
    flood = "".join(f"ERROR 03-04 10:00:09 [a.py:{n}] request {n:x} failed\n" for n in range(10_000, 12_000))
    assert read(f"{flood}RuntimeError: Error 803 came from the driver\n{flood}").failure.cause == "gpu.driver"


@pytest.mark.parametrize(
    ("log", "advice", "wrong"),
    [
        ("llama_model_load: error loading model: missing tensor 'blk.9.a.weight'", "^Upgrade", "Download"),
        ("llama_model_load: failed to open GGUF file 'a.gguf'", "^Download", "Upgrade"),
        ("gguf_init: invalid magic characters: 'abcd'", "^Get the model in the format", "truncated"),
        ("ValueError: a size = 96 is not divisible by weight quantization block_n = 128.", "blocks", "heads"),
        ("AssertionError: N must be divisible by block_n", "without 4-bit", "parallel"),
        ("ValueError: attention heads (52) must be divisible by tensor parallel size (3).", "divides", "blocks"),
        ("RuntimeError: Could not find nvcc", "CUDA toolkit", "gcc"),
        ("RuntimeError: Failed to find C compiler.", "gcc", "CUDA"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", "toolkit that knows", "gcc"),
        ("FileNotFoundError: No such file or directory: 'ninja'", "ninja", "gcc"),
        ("/usr/bin/ld: cannot find -lcuda\nsubprocess.CalledProcessError: Command '['/usr/bin/gcc', 'a.c']' failed.", "^Run ldconfig", "headers"),
        ("ValueError: Free memory on device (3/24 GiB) on startup is less than desired", "^Lower --gpu-memory-utilization", "context"),
        ("ValueError: No available memory for the cache blocks.", "^Raise --gpu-memory-utilization", "context"),
        ("ValueError: To serve at least one request of this length, more is needed", "^Lower --max-model-len", "free"),
        ("RuntimeError: The memory capacity is unbalanced.", "^Stop the other", "context"),
        ("llama_init_from_model: V cache quantization requires flash_attn", "--flash-attn on", "sdpa"),
        ("RuntimeError: CUDA error: CUDA-capable devices is/are busy or unavailable", "exclusive", "replace"),
    ],
)  # fmt: skip
def test_a_fix_fits_its_own_message(log, advice, wrong):
    reading = read(f"{log}\n")
    assert reading.confidence == "high"
    assert re.search(advice, reading.failure.fix.text) and wrong not in reading.failure.fix.text


def test_a_kernels_invalid_argument_is_not_the_command_lines():
    assert read("RuntimeError: CUDA error: invalid argument\n").failure.cause == "warmup.run"
    assert read("error: invalid argument: --odd\n").failure.cause == "engine.flags"


def test_a_circumstance_adds_to_a_fix_that_it_bears_on_and_is_nothing_alone():
    mixed = "WARNING 03-04 10:00:02 [cuda.py:6] Detected different devices in the system: A, B.\n"
    assert "CUDA_VISIBLE_DEVICES" in said(read(f"{mixed}ValueError: Bfloat16 is only supported on newer GPUs\n"))
    assert "CUDA_VISIBLE_DEVICES" not in said(read(f"{mixed}OSError: Address already in use\n"))
    assert read(mixed + READY).outcome == "healthy"


@pytest.mark.parametrize(
    ("log", "code", "confidence"),
    [
        ("RuntimeError: CUDA out of memory.\n", 1, "high"),
        ("OSError: Address already in use\n", 1, "medium"),
        ("UserWarning: Not enough free disk space to download the file.\n", 1, "medium"),
        ("IndexError: odd\n", 1, "low"),
        (READY, 0, None),
    ],
)
def test_the_report_says_how_sure_it_is(log, code, confidence):
    done, report = cli("explain", "-", input=log), json.loads(cli("explain", "-", "--json", input=log).stdout)
    assert (done.returncode, report["facts"]["confidence"]) == (code, confidence)
    assert re.findall(r"Confidence: (\w+)", done.stdout) == ([confidence] if confidence else [])


def test_the_tables_name_only_checks_and_stages_that_exist():
    table, known = subjects(), knowledge()
    causes = {each.cause for each in (*table.subject, *known.signature)}
    causes |= table.settings.keys()
    causes |= {cause for each in known.circumstance for cause in each.bears_on}
    assert causes <= set(get_args(CheckId))
    assert {stage for each in table.subject for stage in each.stages} - set(table.stage) == {"", "weights", "profile"}
    assert not broken_logs()


def test_a_real_interpreters_traceback_is_read(tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "tinyops.py").write_text("class Oddity(BaseException): ...\nraise Oddity('odd')\n")
    done = subprocess.run([sys.executable, "-c", "import tinyops"], cwd=packages, capture_output=True, text=True)
    failure = read(done.stderr).failure
    assert (failure.cause, failure.subject) == ("engine.packages", "tinyops")


@pytest.mark.parametrize(
    ("ending", "is_healthy"),
    [
        ("llm.service: Main process exited, code=killed, status=9/KILL", False),
        ("llm.service: Main process exited, code=exited, status=1/FAILURE", False),
        ("HW Exception by GPU node-2 (Agent handle: 0x1) reason :GPU Hang", False),
        ("llm.service: Main process exited, code=killed, status=15/TERM", True),
    ],
)
def test_a_supervisor_or_a_driver_may_have_the_last_word(ending, is_healthy):
    assert (read(f"{START}{READY}{ending}\n").outcome == "healthy") == is_healthy
