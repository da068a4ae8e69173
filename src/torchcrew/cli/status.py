"""torchcrew status: what a served job is doing."""

import dataclasses
import json

from torchcrew.client.jobs.job import load
from torchcrew.client.jobs.live import add_job_option
from torchcrew.client.options.parser import Parser
from torchcrew.text import rank_list


def main(argv: list[str]) -> int:
    parser = Parser("status", "Show the served job. The exit status is 1 if it has ended.")
    add_job_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    status = load(args.job).status()
    rows = {
        "job": f"{status.job_id or status.name} ({status.scheduler})",
        "state": status.state + (f": {status.detail}" if status.detail else ""),
        "hosts": ", ".join(status.hosts),
        "run": status.command and f"{status.command} on {status.world_size} ranks",
        "paused": status.paused and f"{rank_list(status.paused)}; attach with torchcrew debug",
        "runs": status.runs,
        "last": status.last_status is not None and f"exit status {status.last_status}",
    }
    text = "\n".join(f"{name + ':':8}{value}" for name, value in rows.items() if value)
    print(json.dumps(dataclasses.asdict(status), indent=2) if args.json else text)
    return 1 if status.state == "ended" else 0
