"""Make an environment for the GPU checks on a machine that has torch and no network.

    python -m tests.gpu.offline gather WHEELS 3.12     where there is a network
    python -m tests.gpu.offline install WHEELS VENV    with the Python that has torch

`install` needs no pip.
"""

import ast
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import venv
import warnings
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIMIT_MB = 50
# cryptography serves only links between hosts.
LEFT_OUT = ("torch", "cryptography")
FOR_TESTS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "tqdm")
# pip judges markers by the Python that runs it, and would miss what only older ones need.
FOR_OLD_PYTHONS = ("exceptiongroup", "tomli", "typing-extensions")
PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 29)))
DIGITS = "digits.csv.gz"


def dependencies():
    project = (ROOT / "pyproject.toml").read_text()
    listed = ast.literal_eval(re.search(r"(?ms)^dependencies = (\[.*?^\])", project)[1])
    return [each for each in listed if re.match(r"[\w-]+", each)[0] not in LEFT_OUT]


def download(folder, python, *requirements, platforms=PLATFORMS):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--dest={folder}", f"--python-version={python}"]
    command += [f"--platform={each}" for each in platforms]
    subprocess.run([*command, *requirements], check=True)


def gather(wheels, python):
    wheels = Path(wheels)
    for old in (*wheels.glob("*.whl"), *wheels.glob("python-version")):
        old.unlink()
    download(wheels, python, *dependencies(), *FOR_TESTS, *FOR_OLD_PYTHONS)
    next(wheels.glob("fonttools-*")).unlink()  # Its pure wheel is 5 MB smaller.
    download(wheels, python, "fonttools", platforms=["any"])
    with tempfile.TemporaryDirectory() as folder:
        download(folder, python, "--no-deps", "scikit-learn")
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            (wheels / DIGITS).write_bytes(wheel.read(f"sklearn/datasets/data/{DIGITS}"))
    (wheels / "python-version").write_text(python)
    megabytes = sum(each.stat().st_size for each in wheels.iterdir()) / 1e6
    print(f"{wheels} holds {megabytes:.1f} MB for Python {python}.")
    if megabytes >= LIMIT_MB:
        sys.exit(f"That is not under {LIMIT_MB} MB: add what the checks do not need to LEFT_OUT.")


def require_a_card():
    if not importlib.util.find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch: name one that has, as in PYTHON=/opt/bin/python")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # The wheels will bring it.
    import torch

    remedy = "Without a card, make test-cuda runs the same checks on stand-ins"
    if not (torch.version.cuda and torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} in {sys.executable} sees no NVIDIA GPU. {remedy}")
    if not shutil.which("nvidia-smi"):
        sys.exit("nvidia-smi, which measures the GPUs' memory, is not on the PATH: add its folder")


def install(wheels, prefix):
    """The environment sees the wheels first, then this checkout, then this Python's packages."""
    require_a_card()
    wheels, python = Path(wheels), "{}.{}".format(*sys.version_info)
    stamp = wheels / "python-version"
    if not stamp.exists() or stamp.read_text() != python:
        sys.exit(
            f"{wheels} has no wheels for Python {python}: where there is a network, "
            f"run make card-wheels CARD_PYTHON={python}, and bring that folder here"
        )
    venv.create(prefix, clear=True, symlinks=True)
    packages = Path(prefix, f"lib/python{python}/site-packages")
    for wheel in wheels.glob("*.whl"):
        # This torch may have been built for the NumPy beside it, and fail with a newer one.
        if not (wheel.name.startswith("numpy-") and importlib.util.find_spec("numpy")):
            shutil.unpack_archive(wheel, packages, "zip")
    shutil.copytree(HERE / "site_packages", packages, dirs_exist_ok=True)
    shutil.copy(wheels / DIGITS, packages / "sklearn")
    inherited = [each for each in sys.path if each.endswith("-packages")]
    lines = [ROOT / "src", *(f"import site; site.addsitedir({each!r})" for each in inherited)]
    (packages / "inherited.pth").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    {"gather": gather, "install": install}[sys.argv[1]](*sys.argv[2:])
