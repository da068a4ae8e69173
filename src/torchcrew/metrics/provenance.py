"""The description of how a run was started, without whatever looks like a secret."""

import argparse
import dataclasses
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchcrew import __version__
from torchcrew.errors import UsageError
from torchcrew.metrics.formats import json_number

HIDDEN = "[hidden]"

# Only variables that are known to explain a run are kept: any other may hold a secret.
_VARIABLES = re.compile(
    r"(NCCL|RCCL|CCL|GLOO|OMP|MKL|CUDA|CUBLAS|HIP|ROCR|ZE|PYTORCH|TORCH)_\w+"
    r"|TORCHCREW_(DEVICE|BACKEND)|TORCHELASTIC_RESTART_COUNT"
    r"|SLURM_JOB_(ID|NAME|NODELIST|PARTITION)|PBS_(JOBID|JOBNAME|QUEUE)"
)
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|webhook"
    r"|(api|access|private|auth)_?(key|token)"
    r"|(^|_)(auth|pass|dsn|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!mask_)token|key)$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # The user and password in a URL.
    r"|(?<=Bearer )\S+"
    r"|\b(hf_[A-Za-z0-9]{20,}|(sk-|gh[pousr]_|github_pat_|xox[abp]-)[\w-]{20,}|AKIA[A-Z0-9]{16})"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=(?=([^&;\s]+))")


def is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words))


def scrub(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and value in text and is_secret(name):
            text = text.replace(value, HIDDEN)
    for name, value in _ASSIGNMENT.findall(text):
        if is_secret(name) or name.lower().endswith(("sig", "signature")):
            text = text.replace(f"{name}={value}", f"{name}={HIDDEN}")
    return _SECRET_TEXT.sub(HIDDEN, text).encode(errors="backslashreplace").decode()


def clean_config(config: object) -> dict[str, Any]:
    """The configuration as values that JSON can hold."""
    cleaned = _clean({} if config is None else config, ())
    if not isinstance(cleaned, dict):
        raise UsageError(
            "config must be a mapping, a dataclass or an argparse.Namespace, "
            f"not a {type(config).__name__}"
        )
    return cleaned


def _clean(value: Any, parents: tuple[int, ...]) -> Any:
    if id(value) in parents:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, Mapping):
        return {
            scrub(str(key)): HIDDEN if _conceals(str(key), item) else _clean(item, parents)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [_clean(item, parents) for item in value]
    if value is None or type(value) in (bool, int):
        return value
    return json_number(float(value)) if isinstance(value, float) else scrub(str(value))


def _conceals(name: str, value: object) -> bool:
    return value is not None and not isinstance(value, bool) and is_secret(name)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under dotted names."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def clean_command(words: Sequence[str]) -> list[str]:
    cleaned = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if before.startswith("-") and "=" not in before and is_secret(before) and word[:2] != "--":
            cleaned.append(HIDDEN)
        else:
            cleaned.append(scrub(f"{name}={HIDDEN}" if equals and is_secret(name) else word))
    return cleaned


def environment(**facts: str) -> dict[str, Any]:
    """The command, versions and settings of this process, with `facts` among them."""
    return {
        "command": clean_command(sys.argv),
        **facts,
        "torchcrew": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "git": _revision(),
        "variables": {
            name: HIDDEN if is_secret(name) else scrub(value)
            for name, value in sorted(os.environ.items())
            if _VARIABLES.fullmatch(name)
        },
    }


def _revision() -> str | None:
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout.strip() or None
