import json
from pathlib import Path

from torchcrew.compat.monarch import job_load, serve

SCRIPT = """
import os, pathlib, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor({})
dist.all_reduce(total)
pathlib.Path("rank" + os.environ["RANK"]).write_text(str(total.item()))
dist.destroy_process_group()
"""


def test_a_served_job_is_loaded_again_and_runs_the_edited_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT.format(1))
    job = serve(
        ["torchrun", "--nproc-per-node=2", "--standalone", "train.py"], scheduler="local_cwd"
    )
    try:
        job.run_spmd()
        assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["2", "2"]
        assert json.loads(Path(".monarch/job_state.pkl").read_text())

        Path("train.py").write_text(SCRIPT.format(3))
        job_load(".monarch/job_state.pkl").run_spmd()
        assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["6", "6"]

        Path("rank0").unlink()
        job_load().run_spmd()
        assert Path("rank0").read_text() == "6"
    finally:
        job.stop()
