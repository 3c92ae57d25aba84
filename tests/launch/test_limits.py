"""YAML and arguments are read within stated limits, and what is beyond them gets a message."""

import json
import resource

import pytest
import yaml

import doctor
from doctor.errors import UsageError
from doctor.pipeline.request import make_request
from doctor.yaml_files import read_yaml
from tests.support.deploys import cli


def bomb(first, line):
    return "\n".join(
        [f"a0: &a0 {first}", *(line.format(n=n, refs=", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 10))]
    )


ALIASES = bomb("[x]", "a{n}: &a{n} [{refs}]")
BAD_YAML = {
    "aliases": (ALIASES, "limit is 50,000 values"),
    "merges": (bomb("{k: v}", "a{n}: &a{n} {{<<: [{refs}]}}"), "limit is 50,000 values"),
    "one long text, often": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 50}]", "limit is 4,000,000 characters"),
    "recursive": ("a: &a\n  b: *a", "line 2, column 6: an alias refers to a value that holds it"),
    "deep": ("a: " + "[" * 5000, "limit is 64 levels"),
    "deep by aliases": ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "64 levels"),
    "large": ("#" * 1_000_001, "limit for YAML is 1,000,000 bytes"),
    "number": ("a: " + "1:" * 2000 + "1", "limit for a number"),
    "date": ("a: 1\nrevision: 2024-13-45", "line 2, column 11: the value is read as a timestamp.*put it in quotes"),
    "hour": ("a: 2024-01-01 25:00:00", "read as a timestamp"),
    "tagged": ("a: !!bool maybe", "read as a bool"),
    "escape": ('a: "\\UFFFFFFFF"', "not valid YAML"),
    "version": ("%YAML 1." + "1" * 5000 + "\n---\na: 1", "not valid YAML"),
    "code": ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    "tab": ("a:\n\tb: 1", r"line 2, column 1: .*found character '\\t'"),
    "control": ("a: \x00", "control character"),
    "two documents": ("a: 1\n---\nb: 2", "in one document"),
    "list": ("- a", "must hold `flag: value` lines"),
    "date as a key": ("hf-overrides: {2024-01-01: x}", "a key that JSON cannot hold"),
    "many flags": (f"served-model-name: [{'a, ' * 3000}]", "limit is 2,000"),
}


@pytest.mark.parametrize("name", BAD_YAML)
def test_yaml_that_cannot_be_read_says_why(tmp_path, name):
    content, message = BAD_YAML[name]
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(UsageError, match=f"--config .*c.yaml .*{message}"):
        make_request({}, ["vllm", "serve", "m", "--config", str(tmp_path / "c.yaml")])


def test_ordinary_anchors_dates_and_documents_are_read_as_pyyaml_reads_them(tmp_path):
    content = "base: &b {x: [1, 2.5], d: 2024-12-31}\none: {<<: *b, y: '2024-13-45'}\ntwo: *b\n---\n- &b no\n- *b\n"
    (tmp_path / "c.yaml").write_text(content)
    assert read_yaml(tmp_path / "c.yaml", "it") == list(yaml.safe_load_all(content))


def test_an_alias_bomb_and_an_endless_file_are_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "c.yaml").write_text(ALIASES)

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20))

    for file in (tmp_path / "c.yaml", "/dev/zero"):
        done = cli("check", "--gpu", "L4", "--", "vllm", "serve", "m", "--config", file, preexec_fn=capped)
        assert (done.returncode, "the limit" in done.stderr) == (2, True)


SERVE = ["vllm", "serve", "m"]
BAD_COMMANDS = {
    "long": ([*SERVE, "--chat-template", "x" * 140_000], "limit is 131,072 characters"),
    "wordy": ([*SERVE, *["--x"] * 2000], "limit is 2,000"),
    "doubling": ("A=xx; " + "A=$A$A; " * 60 + "vllm serve m", "limit is 131,072 characters"),
    "appending": ("A=xx; " + "A+=$A; " * 60 + "vllm serve m", "limit is 131,072 characters"),
    "splitting": ("A='x '; " + "A=$A$A; " * 12 + "vllm serve m $A", "limit is 2,000"),
    "a shell that runs itself": ("""export A='sh -c "$A"'; sh -c "$A"; vllm serve m""", "too many scripts"),
    "deep JSON": ([*SERVE, "--hf-overrides", '{"a":' * 900 + "1" + "}" * 900], "limit is 64 levels"),
    "deep key": ([*SERVE, "--hf-overrides" + ".a" * 5000, "1"], "limit is 64 levels"),
    "adapters": ([*SERVE, "--lora-modules", "a," * 5000], "too many adapters"),
    "GPUs": (["docker", "run", "--gpus", "1" * 5000, "vllm/vllm-openai"], "too large for a count"),
    "size": (["docker", "run", "--shm-size", "1" * 5000, "vllm/vllm-openai"], "not a size"),
}


@pytest.mark.parametrize("name", BAD_COMMANDS)
def test_a_command_beyond_a_limit_names_it(name):
    command, message = BAD_COMMANDS[name]
    with pytest.raises(UsageError, match=message):
        doctor.check(command=command, gpu="L4")


def test_brackets_inside_a_json_text_are_no_levels():
    overrides = {"note": '"[' * 100}
    assert make_request({}, [*SERVE, "--hf-overrides", json.dumps(overrides)]).options["overrides"] == overrides


@pytest.mark.parametrize("unit", ["a", "a.", "a-", "-", "sk-", "eyJ-", "key=[", "://a:", "{{ x }}"])
def test_a_long_argument_is_judged_and_kept_whole(tiny, unit):
    template = "x " + unit * (120_000 // len(unit))
    report = doctor.check(command=["vllm", "serve", tiny, "--chat-template", template], gpu="L4")
    assert (report.verdict, report.request.launch.arguments[-1]) == ("pass", template)
