"""Read what a History stored without using its own reader."""

import json


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def stored_rows(directory):
    return [strict_json(line) for line in (directory / "metrics.jsonl").read_bytes().splitlines()]


def stored_means(directory, name="loss"):
    """(step, mean) in the order of the file, so that a duplicate shows."""
    rows = stored_rows(directory)
    return [(row["step"], row["metrics"][name]["mean"]) for row in rows if name in row["metrics"]]


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}
