"""The manual's code runs, its links lead somewhere, and it names the whole interface."""

import json
import re
import shlex

import pytest

import torchcrew as tc
from benchmarks.report import headline, read_sections
from tests.support import manual
from tests.support.manual import BLOCKS, DOCS, PAGES, ROOT, SETTINGS, for_each_block, prose
from tests.test_interface import flags_of
from torchcrew.cli.main import COMMANDS

README = ROOT / "README.md"


def first_block(page, language):
    return next(block.code for block in manual.blocks(page) if block.language == language)


def test_each_block_is_run_or_is_output_or_says_why_not():
    for page in PAGES:  # No block is indented, or fenced in a way that the tests do not read.
        assert not re.search(r"```|~~~|\n\n(    |\t)|<!-- (run|not run|continues)", prose(page)), (
            page
        )
    for block in BLOCKS:
        if block.language == "json":
            json.loads(block.code)
        elif block.language == "text":
            assert not re.match(r"(torchcrew|python|make|pip|import|from) ", block.code), block.name
        else:
            assert block.setting in (*SETTINGS[block.language], None), block.name


@for_each_block("on two ranks")
def test_a_python_block_runs_on_two_ranks(warm, block):
    said = warm.run("run", warm.write("block.py", block.code)).stderr
    assert "Traceback" not in said and "torchcrew:0:" not in said  # Our warnings begin so.


@pytest.mark.integration
@for_each_block("with optional packages")
def test_a_python_block_feeds_its_trackers(warm, block):
    warm.run("run", warm.write("block.py", block.code))
    assert list(warm.folder.rglob("events.out.tfevents.*"))


@for_each_block("through its breakpoint")
def test_a_python_block_pauses_and_goes_on(warm, block):
    run = warm.start("run", warm.write("block.py", block.code))
    run.expect("reached a breakpoint")
    warm.run("debug", input="continue\n")
    assert run.wait() == 0


@pytest.mark.integration
@for_each_block("in a folder", "with python")
def test_a_block_runs_as_typed(work, block):
    manual.write_scripts(work)
    done = manual.run(work, block)
    if "train.py" in block.code:
        assert len(manual.hosts_that_ran(work)) > 1
    else:
        assert done.stdout
    work.assert_nothing_is_left()


@for_each_block("beside a paused run")
def test_a_shell_block_finds_a_live_run(warm, block):
    run = warm.start("run", warm.write("train.py", "breakpoint()").name)
    run.expect("reached a breakpoint")
    assert "train.py" in manual.run(warm, block).stdout
    warm.run("debug", input="quit\n")
    run.wait()


@pytest.mark.integration
@for_each_block("beside stored metrics")
def test_a_shell_block_reports_on_stored_metrics(warm, block):
    script = """
        import torchcrew as tc
        for name in ("first", "a", "b"):
            history = tc.History(f"runs/{name}")
            history.update({"val/loss": 0.5})
            history.flush()
    """
    warm.run("run", "-n", 1, warm.write("train.py", script))
    assert "val/loss" in manual.run(warm, block).stdout


def test_the_readmes_script_prints_the_same_loss_at_every_world_size(warm):
    script = warm.write("train.py", first_block(README, "python"))
    losses = [float(warm.run("run", "-n", n, script).stdout.split()[1]) for n in (1, 2, 3)]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def test_the_quick_start_keeps_its_last_step(warm):
    script = warm.write("train.py", first_block(DOCS / "quickstart.md", "python"))
    first, second = (warm.run("run", script).stdout for _ in range(2))
    assert "step 105  loss=" in first and "loss=" not in second
    assert list(warm.folder.glob("runs/first/checkpoints/step-00000105*"))


def test_the_readmes_report_is_what_a_failure_prints(warm):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        def load_batch(step):
            if step == 3 and dist.get_rank() == 1:
                raise ValueError("bad batch")
            return torch.ones(2, 4)
        for step in range(5):
            loss = model(load_batch(step)).mean()
            loss.backward()
    """
    warm.write("train.py", script)
    printed = warm.run("run", "train.py", status=1).stderr
    # Its last line depends on which ranks notice the failure before they are stopped.
    shown = first_block(README, "text").rpartition("Ranks")[0]
    assert re.search(re.sub(r"node2|(?<=line\\ )\d+", r"\\S+", re.escape(shown)), printed), printed


def test_the_readmes_figures_are_those_of_the_performance_page():
    assert headline(read_sections()[1]) in README.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_flags_and_names_exist_in_prose_too(page):
    shell = [block.code for block in manual.blocks(page) if block.language == "sh"]
    for code in [*shell, *re.findall(r"`([^`]+)`", prose(page))]:
        for line in re.findall(r"(?<!\S)torchcrew (?!as )([a-z].*)", re.sub(r"#.*|\\\n", "", code)):
            command, *words = shlex.split(line)
            ours = re.split(r"\S+\.py", " ".join(word for word in words if " " not in word))[0]
            ours = re.sub(r"(?<=--starter-option) \S+", "", ours)  # Its value is another's flag.
            assert command in COMMANDS, line
            assert set(re.findall(r"(?<!\S)--[\w-]+", ours)) <= set(flags_of(command)), line
        for target in re.findall(r"^make ([\w-]+)", code, re.MULTILINE):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    assert set(re.findall(r"\btc\.(\w+)", page.read_text())) <= set(tc.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(target)))
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_the_manual_names_every_public_name_page_and_flag():
    api, index = (DOCS / "reference/api.md").read_text(), (DOCS / "README.md").read_text()
    assert [name for name in tc.__all__ if not re.search(rf"`@?{name}\b", api)] == []
    pages = {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} - {"README.md"}
    assert pages <= set(re.findall(r"\]\((.*?)\)", index))
    text = "".join(page.read_text() for page in PAGES)
    flags = {flag for command in COMMANDS for flag in flags_of(command) if "_" not in flag}
    assert sorted(flag for flag in flags if flag not in text) == []
