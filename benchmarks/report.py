"""Run the benchmarks, or those that are named, and write their sections of docs/performance.md."""

import ast
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
NAMES = "launch soak warm failures two_hosts scale ddp fsdp shard checkpoint should_stop history"
NEEDS_ROOT = ("two_hosts",)


def section(name):
    source = ast.parse((ROOT / f"benchmarks/{name}.py").read_text())
    title, _, method = ast.get_docstring(source).partition("\n")
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    figures = subprocess.check_output(command, cwd=ROOT, text=True, timeout=3600).strip()
    machine = (
        f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )
    footer = f"`make bench ONLY={name}` on {machine}."
    return f"## {title.rstrip('.')}\n\n{figures}\n\n{method.strip()}\n\n{footer}\n\n"


def main():
    if unknown := set(sys.argv[1:]) - set(NAMES.split()):
        sys.exit(f"there is no benchmark {unknown.pop()}; choose from {NAMES}")
    for name in sys.argv[1:] or NAMES.split():
        if name in NEEDS_ROOT and os.geteuid():
            print(f"{name} needs root for its three hosts, so its figures stay as they are")
            continue
        print(text := section(name), flush=True)
        introduction, *parts = re.split(r"<!-- (\w+) -->\n", PAGE.read_text())
        sections = {**dict(zip(parts[::2], parts[1::2], strict=True)), name: text}
        kept = (
            f"<!-- {each} -->\n{sections[each].rstrip()}\n"
            for each in NAMES.split()
            if each in sections
        )
        PAGE.write_text("\n".join([introduction.rstrip() + "\n", *kept]))


if __name__ == "__main__":
    main()
