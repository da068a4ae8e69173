"""Time limits. A bare number is minutes to Slurm (`time`) and seconds to PBS (`walltime`)."""

import re

from torchcrew.errors import UsageError


def slurm_seconds(text: str) -> int | None:
    """None if it is no duration, such as UNLIMITED."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not found:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))


def pbs_seconds(text: str) -> int | None:
    if not re.fullmatch(r"\d+(:\d+){0,2}", text):
        return None
    return sum(int(p) * u for p, u in zip(text.split(":")[::-1], (1, 60, 3600), strict=False))


def clock(seconds: int | None, written: str) -> str:
    """HH:MM:SS, which means the same to both."""
    if seconds is None:
        raise UsageError(f"the time limit {written} is not understood; write it as HH:MM:SS")
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def warning_seconds(limit: int | None) -> int:
    """How long before the limit to warn. A short job must get some work done first."""
    return max(1, min(120, limit // 4)) if limit else 120
