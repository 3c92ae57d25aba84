"""TGI's flags, against its launcher's help or else the list that was read from each release."""

import pytest

from tests.support.deploys import engine_stack, served


def unknown(judged):
    return [(finding.subject, finding.status) for finding in judged.findings if finding.rule == "flag-exists"]


@pytest.mark.parametrize(
    ("release", "flags", "refused"),
    [
        ("3.3.7", "--max-totl-tokens 4096", "--max-totl-tokens"),
        ("3.3.7", "--max_total_tokens=4096", "--max_total_tokens"),
        ("3.3.7", "--disable-usage-stats", "--disable-usage-stats"),
        ("2.2.0", "--api-key abc", "--api-key"),
        ("1.4.0", "--max-batch-size 4", "--max-batch-size"),
        ("1.4.1", "--max-batch-size 4", None),
        ("2.2.0", "--disable-usage-stats", None),
        ("3.3.7", "--max-total-tokens=4096 -p 80 --huggingface-hub-cache /data", None),
    ],
)
def test_a_flag_that_the_release_lacks_fails(llama_8b, release, flags, refused):
    assert unknown(served(f"tgi {release}", "H100", llama_8b, flags)) == ([(refused, "fail")] if refused else [])


def test_the_fix_names_the_nearest_flag(llama_8b):
    assert "--max-total-tokens" in served("tgi 3.3.7", "H100", llama_8b, "--max-totl-tokens 9").text("engine.flags")


@pytest.mark.parametrize("release", ["", "4.0.0"])
def test_an_unnamed_or_newer_release_only_warns(llama_8b, release):
    judged = served("tgi 3.3.7", "H100", llama_8b, "--novel 1", software=engine_stack("tgi", release))
    assert unknown(judged) == [("--novel", "warn")]


@pytest.mark.parametrize(("flag", "expected"), [("--novel", []), ("--typo", [("--typo", "fail")])])
def test_the_installed_launchers_help_outranks_the_list(llama_8b, flag, expected):
    software = engine_stack("tgi", "3.3.7", flags=("--model-id", "--novel"))
    assert unknown(served("tgi 3.3.7", "H100", llama_8b, f"{flag} 1", software=software)) == expected
