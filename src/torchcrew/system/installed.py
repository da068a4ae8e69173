"""Tell the files that a user edits from those of Python and of installed packages."""

import os
import re

OUR_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
SITE_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")


def is_installed(path: str) -> bool:
    """False for the files that a user edits, editable installs included."""
    return path.startswith((STANDARD_LIBRARY, OUR_FOLDER, "<frozen")) or in_site_packages(path)


def in_site_packages(path: str) -> bool:
    """True for that folder itself, too."""
    return bool(SITE_PACKAGES.match(f"{path}/"))
