"""The manual and the recipes match the product."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

import doctor
from doctor.cli import app
from doctor.pipeline.plugins import ORDER
from doctor.pipeline.request import make_request
from tests.support import checkpoints
from tests.support.deploys import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_check_reference_is_current_and_whole():
    page = (ROOT / "docs/checks.md").read_text()
    assert page == cli("checks", "--markdown").stdout, "run `make docs`"
    assert tuple(dict.fromkeys(re.findall(r"^## (\S+)", page, re.M))) == ORDER


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        (page.parent / target).resolve()
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    }
    assert [link for link in links if not link.exists()] == []
    assert set(PAGES[1:]) <= links


def anchors_of(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.+)", prose, re.M)}


def test_each_anchor_is_a_heading():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text())
        if anchor not in anchors_of(page.parent / target if target else page)
    ]
    assert broken == []


def test_the_readme_has_a_picture_that_fetches_nothing():
    (source,) = re.findall(r'<img src="([^"]+)"', PAGES[0].read_text())
    picture = (ROOT / source).read_text()
    assert "FAIL" in picture
    assert re.findall(r"https?://[^\"]+", picture) == ["http://www.w3.org/2000/svg"]


def test_the_example_deployment_fails_at_the_line_that_the_manual_shows(tmp_path):
    model = checkpoints.llama(tmp_path / "model", max_position_embeddings=8192)
    report = doctor.check(str(model), file=str(ROOT / "examples/deployment.yaml"))
    (failure,) = [each for each in report.reports[0].findings if each.blocks]
    page = (ROOT / "docs/ci.md").read_text()
    assert f"{failure.id}  {failure.summary}\n      At: examples/deployment.yaml:{failure.source.line}\n" in page


@pytest.mark.parametrize("name", ["check", "fit"])
def test_the_examples_in_help_are_commands_that_the_doctor_takes(name):
    assert_all_are_taken(commands_in(get_command(app).commands[name].help))


def test_the_plugin_page_shows_the_example_as_it_is():
    assert (ROOT / "examples/open-files-check/open_files_check.py").read_text() in (
        ROOT / "docs/plugins.md"
    ).read_text()


def commands_in(value):
    if isinstance(value, str):
        found = re.findall(
            r"^[^`\n]*?llmdoctor ((?:check|fit|snapshot|explain|diff)\b.*)", value.replace("\\\n", ""), re.M
        )
        return [shlex.split(line, comments=True) for line in found]
    if isinstance(value, dict) and "llmdoctor" in str(value.get("command")):
        return [[*value["command"][1:], *value["args"]]]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [command for member in members for command in commands_in(member)]


def assert_all_are_taken(commands):
    assert commands
    for name, *arguments in commands:
        given = get_command(app).commands[name].make_context(name, arguments).params
        if given.get("command") and arguments[-1] != "COMMAND":  # fit's output ends with that placeholder
            launch = make_request({"engine": given["engine"]}, given["command"]).launch
            assert (launch.refused, launch.unmodelled) == ((), ())


@pytest.mark.parametrize(
    "path",
    [
        *(ROOT / f"examples/{name}" for name in ("gitlab-ci.yml", "helm-pre-upgrade.yaml", "init-container.yaml")),
        ROOT / "examples/Dockerfile",
        ROOT / "README.md",
        *(ROOT / f"docs/{name}.md" for name in ("ci", "dry-run", "engines", "files", "fit", "tickets", "warmup")),
        *(ROOT / f"docs/{name}.md" for name in ("hardware", "machine", "records")),
    ],
    ids=lambda path: path.name,
)
def test_every_command_that_is_shown_is_one_that_the_doctor_takes(path):
    assert_all_are_taken(
        commands_in(yaml.safe_load(path.read_text()) if path.suffix.endswith("ml") else path.read_text())
    )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH: `make tools` installs it")
def test_the_github_recipe_passes_actionlint():
    assert subprocess.run(["actionlint", ROOT / "examples/github-actions.yml"]).returncode == 0
