"""A server that cannot be judged carries the line at fault as data."""

import pytest

from doctor.facts.source import Source
from tests.support.declared import servers, write

SERVICE = "services:\n  llm:\n    image: vllm/vllm-openai\n    command: --model m\n"
POD = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai\n    args: [m]\n    env: 3\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("compose.yaml", SERVICE + "    scale: $X\n", 5),
        ("compose.yaml", SERVICE + "    gpus: $X\n", 5),
        ("pod.yaml", POD, 7),
        ("run.sh", "vllm serve m\n  --port 1\n", 2),
        ("llm.service", "[Service]\nExecStart=/usr/bin/vllm serve m\n  --port 1\n", 3),
    ],
)
def test_an_unreadable_server_is_marked_at_the_fault(name, text, line):
    write({name: text})
    (server,) = servers(name)
    assert server.workload.unreadable
    assert server.definition.edits["command"].source == Source(name, line)


def test_an_unknown_word_knows_where_it_was_written():
    write({"compose.yaml": SERVICE.replace("--model m", "--model $X")})
    (server,) = servers("compose.yaml")
    assert (server.workload.unreadable, server.workload.command[-1].source) == (None, Source("compose.yaml", 4))
