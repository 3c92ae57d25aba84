"""A server's own command, processes and routes under the simulation, driven by a made-up server."""

import platform
import socket
import sys
import uuid
from pathlib import Path

import pytest

from doctor.runners.server.forms import first_requests
from tests.support.toy_driver.runs import GPU, MIB, DryRuns

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")

SUPPORT = Path(__file__).parents[1] / "support"
JOB = {
    "driver": str(SUPPORT / "toy_server_driver"),
    "program": ["python", "-m", "toy_server"],
    "requests": first_requests(),
    "gpus": [GPU] * 3,
    "patience": 60,
}
# As in a container, where only the filter of system calls keeps an engine off the network.
WITHOUT_NAMESPACES = (
    f"import runpy, sys; runpy.run_path('{SUPPORT}/container.py')['forbid']('unshare');"
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    with DryRuns(tmp_path_factory.mktemp("a-scratch-folder-" * 8), launcher=["-c", WITHOUT_NAMESPACES]) as runs:
        yield lambda *arguments: runs(*arguments, **JOB)


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_replies_and_its_log_and_routes_give_the_figures(serve, ranks):
    answer = serve("--ranks", ranks)
    assert (answer["outcome"], answer["replied"], answer["gaps"]) == ("starts", True, [])
    assert (answer["ranks"][0]["weights_bytes"], answer["max_model_len"]) == (4 * MIB, 77)


def test_a_ranks_own_error_is_the_refusal_though_the_front_end_hides_it(serve):
    answer = serve("--ranks", 3, "--fault", "last rank")
    assert (answer["outcome"], answer["stage"]) == ("refused", "model")
    assert answer["error"]["message"] == "7 heads do not divide"


def test_an_error_that_follows_a_ranks_death_is_no_refusal(serve):
    answer = serve("--fault", "crash")
    assert answer["outcome"] == "unknown" and "crashed (Killed)" in answer["reason"]


def test_the_front_ends_error_is_a_refusal_though_it_stopped_its_ranks(serve):
    answer = serve("--fault", "front end")
    assert (answer["outcome"], answer["stage"], answer["error"]["message"]) == (
        "refused",
        "server",
        "the parser is unknown",
    )


def test_a_refusal_that_a_short_cut_caused_is_withdrawn(serve):
    answer = serve("--fault", "few graphs")
    assert (answer["outcome"], answer["replied"], answer["short_cuts"]) == ("starts", True, [])


def test_a_part_that_cannot_be_simulated_is_left_out_and_named(serve):
    answer = serve("--fault", "new graph method")
    assert (answer["outcome"], answer["replied"]) == ("starts", True)
    assert "without its CUDA graphs" in answer["gaps"][0] and "is_new_in_this_release" in answer["gaps"][0]


def test_a_part_is_not_left_out_to_get_round_the_engines_own_error(serve):
    answer = serve("--fault", "slip in capture")
    assert answer["outcome"] == "unknown" and "TypeError" in answer["reason"]


def test_a_server_that_turns_every_request_down_gives_its_words(serve):
    answer = serve("--fault", "bad defaults")
    assert (answer["outcome"], answer["request_error"]) == (
        "starts",
        "It answered with 400: the penalty must be above zero",
    )


def test_a_health_route_behind_a_guard_is_not_waited_for(serve):
    answer = serve("--fault", "guarded")
    assert (answer["outcome"], answer["request_error"]) == ("starts", None) and "401" in answer["gaps"][0]


def test_a_server_that_started_and_did_not_reply_says_so(serve):
    answer = serve("--fault", "crash in request")
    assert (answer["outcome"], answer["replied"], len(answer["gaps"])) == ("starts", False, 1)


@pytest.mark.parametrize(
    ("template", "outcome"),
    [
        ("{{ messages[0].content }}", "starts"),
        ("{{ messages[1].content.strip() }}", "starts"),  # it insists on a system prompt
        ("{{ messages[0].content[0].text.strip() }}", "starts"),
        ("{{ messages[5].content }}", "refused"),
        ("{% generate %}", "refused"),
    ],
)
def test_a_template_is_refused_only_if_it_takes_no_chat(serve, template, outcome):
    answer = serve("--template", template)
    assert (answer["outcome"], answer["replied"]) == (outcome, outcome == "starts")


def test_its_port_is_its_own(serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        assert serve("--port", other.getsockname()[1])["replied"]
        with pytest.raises(BlockingIOError):
            other.accept()


def test_it_leaves_nothing_in_shared_memory(serve):
    name = uuid.uuid4().hex
    assert serve("--shared", name)["replied"]
    assert not list(Path("/dev/shm").glob(f"{name}*"))
