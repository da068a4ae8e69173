"""What release 0.1.0 showed and stored. The archives are never written again.

manual.tar.gz is `git archive 935835a README.md docs examples tests/interface.txt`. stored.tar.gz
holds the files that record.py left when that release ran it, and in numbers.json what it computed.
"""

import functools
import json
import re
import tarfile
from pathlib import Path

FOLDER = Path(__file__).with_name("0.1.0")


@functools.cache
def files(archive):
    """The content of each file, by its path."""
    with tarfile.open(FOLDER / f"{archive}.tar.gz") as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


def unpack(archive, top, folder):
    """Copy one of the archive's folders into `folder`, and return the copy."""
    for name, content in files(archive).items():
        if name.startswith(f"{top}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder / top


def numbers(kind):
    return json.loads(files("stored")["numbers.json"])[kind]


def python_blocks():
    """The manual's whole programs, by page and number."""
    pattern = re.compile(r"^(<!-- fragment -->\n)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return {
        f"{Path(name).stem}-{number}": code
        for name, content in files("manual").items()
        if name.endswith(".md")
        for number, (fragment, code) in enumerate(pattern.findall(content.decode()))
        if not fragment
    }
