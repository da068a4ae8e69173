"""Which checkpoints of one history are no longer needed."""

from collections.abc import Iterator, Sequence

from torchcrew.checkpoint.manifest import Manifest


def surplus(newest_first: Sequence[Manifest], keep: int | None) -> Iterator[int]:
    """The positions of those to remove.

    The newest `keep` steps stay, and the newest of each name. One with NaN, or from a failure,
    takes the place of none of these: the newest of either kind stays until `keep` steps follow it.
    """
    steps: set[int] = set()
    names: set[str | None] = {None}
    irregular: set[tuple[bool, int | None]] = set()
    for position, manifest in enumerate(newest_first):
        is_needed = manifest.step not in steps and (keep is None or len(steps) < keep)
        if manifest.nan or manifest.at_failure:
            kind = bool(manifest.flaw), manifest.step if keep is None else None
            is_needed &= kind not in irregular
            irregular.add(kind)
        else:
            steps.add(manifest.step)
            is_needed |= manifest.name not in names
            names.add(manifest.name)
        if not is_needed:
            yield position
