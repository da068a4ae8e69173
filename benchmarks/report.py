"""Run the benchmarks, or those that are named, and write their figures into the manual."""

import ast
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
NAMES = (
    "real_scripts launch warm failures two_hosts scale elastic joining ddp fsdp checks "
    "shard checkpoint autosave should_stop history stragglers watching"
).split()
NEEDS_ROOT = ("two_hosts", "elastic")


def measure(name):
    """A benchmark's section of the page: its title, its figures and its method."""
    source = ast.parse((ROOT / f"benchmarks/{name}.py").read_text())
    title, _, method = ast.get_docstring(source).partition("\n")
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    figures = subprocess.check_output(command, cwd=ROOT, text=True, timeout=3600).strip()
    return f"## {title.rstrip('.')}\n\n{figures}\n\n{method.strip()}\n\n"


def read_sections():
    parts = re.split(r"<!-- (\w+) -->\n", PAGE.read_text())
    return parts[0], dict(zip(parts[1::2], parts[2::2], strict=True))


def cells(section, row):
    """The other cells of the table row whose first is `row`."""
    return re.search(rf"^\| {re.escape(row)} \| (.*) \|$", section, re.MULTILINE)[1].split(" | ")


def headline(sections):
    """The README's table, from the page's figures for the Hugging Face fine-tune."""
    labels = {
        "first launch": "the first launch",
        "served": "each run on a [served job](docs/serving.md)",
        "memory": "memory",
    }
    section, table = sections["real_scripts"], "| | torchcrew | torchrun | |\n|---|---|---|---|\n"
    for row, label in labels.items():
        ours, ratio = cells(section, row)[0].removesuffix(")").split(" (")
        theirs = cells(section, "torchrun's memory" if row == "memory" else "torchrun")[0]
        table += f"| {label} | {ours} | {theirs} | {ratio} |\n"
    return table


def write(name, section):
    introduction, sections = read_sections()
    sections[name] = section
    machine = (
        f"The machine: {os.cpu_count()} {platform.machine()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}."
    )
    parts = [f"<!-- {each} -->\n{sections[each].rstrip()}\n" for each in NAMES if each in sections]
    introduction = re.sub("The machine: .*", machine, introduction).rstrip()
    PAGE.write_text("\n".join([f"{introduction}\n", *parts]))
    table = r"(?<=<!-- make bench -->\n)(\|.*\n)+"
    README.write_text(re.sub(table, headline(sections), README.read_text()))


def main():
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"there is no benchmark {unknown.pop()}; choose from {' '.join(NAMES)}")
    for name in sys.argv[1:] or NAMES:
        if name in NEEDS_ROOT and os.geteuid():
            print(f"{name} needs root for its three hosts, so its figures stay as they are")
            continue
        print(section := measure(name), flush=True)
        write(name, section)


if __name__ == "__main__":
    main()
