"""The manual's code runs, its links lead somewhere, and it names the whole interface."""

import re
import shlex
from pathlib import Path

import pytest

import torchcrew as tc
from benchmarks.report import headline, read_sections
from tests.test_interface import flags_of
from torchcrew.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("examples/*.md")])


def blocks(page, language):
    pattern = rf"^(<!-- fragment -->\n)?```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


PYTHON = [
    pytest.param(fragment, code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (fragment, code) in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize(("fragment", "code"), PYTHON)
def test_a_python_block_runs_on_two_ranks(warm, fragment, code):
    compile(code, "block", "exec")
    assert set(re.findall(r"\btc\.(\w+)", code)) <= set(tc.__all__)
    if not fragment:
        assert "Traceback" not in warm.run("run", warm.write("block.py", code)).stderr


def test_the_readmes_script_prints_the_same_loss_at_every_world_size(warm):
    script = warm.write("train.py", blocks(ROOT / "README.md", "python")[0][1])
    losses = [float(warm.run("run", "-n", n, script).stdout.split()[1]) for n in (1, 2, 3)]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def test_the_readmes_figures_are_those_of_the_performance_page():
    assert headline(read_sections()[1]) in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_blocks_use_real_commands_and_flags(page):
    for _, code in blocks(page, "sh"):
        for line in re.findall(r"\btorchcrew (\w.*)", re.sub(r"#.*|\\\n", "", code)):
            command, *words = shlex.split(line)
            ours = re.split(r"\S+\.py", " ".join(word for word in words if " " not in word))[0]
            ours = re.sub(r"(?<=--starter-option) \S+", "", ours)  # Its value is another's flag.
            assert command in COMMANDS, line
            assert set(re.findall(r"(?<!\S)--[\w-]+", ours)) <= set(flags_of(command)), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_the_reference_names_every_public_name_page_and_flag():
    api, index = (DOCS / "reference/api.md").read_text(), (DOCS / "README.md").read_text()
    assert [name for name in tc.__all__ if not re.search(rf"`@?{name}\b", api)] == []
    pages = {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} - {"README.md"}
    assert pages <= set(re.findall(r"\]\((.*?)\)", index))
    manual = "".join(page.read_text() for page in PAGES)
    flags = {flag for command in COMMANDS for flag in flags_of(command) if "_" not in flag}
    assert sorted(flag for flag in flags if flag not in manual) == []
