"""The manual's pages and code blocks, and the files that the blocks take for granted.

A comment on the line before a block says how it runs. Without one, Python runs on two ranks, and
shell in a folder with `train.py`.

    <!-- continues -->          after the page's Python that it follows
    <!-- run: SETTING -->       in one of SETTINGS
    <!-- not run: REASON -->    not at all
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("examples/*.md")])
FENCED = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# Each has its test in tests/test_docs.py or under tests/cluster/.
SETTINGS = {
    "python": (
        "on two ranks",
        "with optional packages",
        "with python",
        "through its breakpoint",
        "on a login node",
    ),
    "sh": (
        "in a folder",
        "beside a paused run",
        "beside stored metrics",
        "on a login node",
        "in a Slurm job",
        "with sbatch",
        "with qsub",
        "on each host",
        "under Apptainer",
    ),
}
# It notes each rank that has reached all the others.
_TRAIN = """
import os, uuid, torchcrew as tc
tc.setup()
assert tc.all_reduce(1) == tc.get_world_size()
open(f"ran-on-{os.uname().nodename}.{uuid.uuid4().hex}", "w").close()
"""


@dataclass(frozen=True)
class Block:
    name: str
    language: str
    marker: str
    code: str

    @property
    def setting(self):
        """Where it runs, or None if it does not."""
        if self.language not in SETTINGS or self.marker.startswith("not run: "):
            return None
        return self.marker.removeprefix("run: ") or SETTINGS[self.language][0]


def blocks(page):
    """The page's blocks, where one that continues another has become part of it."""
    found = []
    for number, (marker, language, code) in enumerate(FENCED.findall(page.read_text())):
        if marker == "continues":
            last = max(index for index, each in enumerate(found) if each.language == language)
            found[last] = replace(found[last], code=f"{found[last].code}\n{code}")
        else:
            found.append(Block(f"{page.relative_to(ROOT)}-{number}", language, marker, code))
    return found


BLOCKS = [block for page in PAGES for block in blocks(page)]


def with_setting(*settings):
    return [block for block in BLOCKS if block.setting in settings]


def for_each_block(*settings):
    """Run a test for each block that has one of the settings."""
    return pytest.mark.parametrize("block", with_setting(*settings), ids=lambda block: block.name)


def prose(page):
    return FENCED.sub("", page.read_text())


def write_scripts(place):
    for name in ("train.py", "evaluate.py"):
        place.write(name, _TRAIN)


def command(place, block):
    """The words that run the block, and fail if any of its lines does."""
    if block.language == "python":
        return ["python", place.write("block.py", block.code)]
    return ["bash", "-euo", "pipefail", place.write("block.sh", block.code)]


def run(place, block, inside=(), **options):
    done = place.execute([*inside, *command(place, block)], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def hosts_that_ran(place):
    """The host of each rank that has run a script to its end."""
    return [path.stem.removeprefix("ran-on-") for path in place.folder.glob("ran-on-*")]
