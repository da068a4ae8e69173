"""The description of how a run was started, without whatever looks like a secret."""

import argparse
import dataclasses
import itertools
import os
import platform
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchcrew import __version__
from torchcrew.errors import UsageError
from torchcrew.metrics.formats import json_number
from torchcrew.redaction import (
    HIDDEN,
    is_secret,
    redact,
    redact_command,
    redact_variables,
    secret_values,
)
from torchcrew.system import git

# Only variables that are known to explain a run are kept: any other may hold a secret.
_VARIABLES = re.compile(
    r"(NCCL|RCCL|CCL|GLOO|OMP|MKL|CUDA|CUBLAS|HIP|ROCR|ZE|PYTORCH|TORCH)_\w+"
    r"|TORCHCREW_(DEVICE|BACKEND)|TORCHELASTIC_(RUN_ID|RESTART_COUNT)"
    r"|SLURM_JOB_(ID|NAME|NODELIST|PARTITION)|PBS_(JOBID|JOBNAME|QUEUE)"
)
_MOST_LEVELS = 100
_MOST_VALUES = 1_000_000


def clean_config(config: object) -> dict[str, Any]:
    """The configuration as values that JSON can hold."""
    config = _opened({} if config is None else config)
    if not isinstance(config, Mapping):
        raise UsageError(
            "config must be a mapping, a dataclass or an argparse.Namespace, "
            f"not a {type(config).__name__}"
        )
    return dict(_redacted(_plain(config, set(), itertools.count(1)), secret_values()))


def _opened(value: Any) -> Any:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return value


def _plain(value: Any, parents: set[int], count: Iterator[int]) -> Any:
    if id(value) in parents:
        return "..."
    if len(parents) > _MOST_LEVELS or next(count) > _MOST_VALUES:
        raise UsageError(
            f"config is beyond the limit of {_MOST_LEVELS} levels and {_MOST_VALUES:,} values",
            "give History the settings only, and keep data in a file of its own",
        )
    opened = _opened(value)
    if opened is None or type(opened) in (bool, int):
        return opened
    if not isinstance(opened, Mapping | list | tuple | set | frozenset):
        return json_number(float(opened)) if isinstance(opened, float) else str(opened)
    parents = parents | {id(value)}
    if isinstance(opened, Mapping):
        return {str(key): _plain(item, parents, count) for key, item in opened.items()}
    return [_plain(item, parents, count) for item in opened]


def _redacted(value: Any, known: Sequence[str]) -> Any:
    if isinstance(value, dict):
        if is_secret(str(value.get("name", "")), value.get("value")):  # As in a pod's variables.
            value = {**value, "value": HIDDEN}
        return {
            redact(key, known): HIDDEN if is_secret(key, item) else _redacted(item, known)
            for key, item in value.items()
        }
    if isinstance(value, list):  # It may be a command line.
        words = redact_command([item if isinstance(item, str) else "" for item in value], known)
        return [
            word if isinstance(item, str) else _redacted(item, known)
            for word, item in zip(words, value, strict=True)
        ]
    return redact(value, known) if isinstance(value, str) else value


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under dotted names."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def environment(**facts: str) -> dict[str, Any]:
    """The command, versions and settings of this process, with `facts` among them."""
    revision = git.revision(sys.argv[0] if sys.argv else "", os.getcwd())
    return {
        "command": redact_command(sys.argv),
        **facts,
        "torchcrew": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "git": revision.commit,
        "dirty": revision.dirty,
        "variables": redact_variables(
            {name: os.environ[name] for name in sorted(os.environ) if _VARIABLES.fullmatch(name)}
        ),
    }
