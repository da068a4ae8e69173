"""torchcrew test."""

import re

import pytest

from tests.checks.reports import Report


def test_it_trains_on_two_ranks_with_no_optional_package(work):
    for package in ("sklearn", "tqdm", "transformers", "wandb", "mlflow", "tensorboard"):
        work.write(f"site/{package}.py", "raise ImportError")
    text = work.run("test", env={"PYTHONPATH": "site", "TORCHCREW_DEVICE": "cpu"}).stdout
    assert re.search(r"ok +devices +ranks 0-1 on cpu\n", text)
    assert "on cpu with gloo" in text and "the same on all 2 ranks" in text
    assert re.search(r"ok +loss +fell from 1\.\d+ to 0\.\d+", text)
    assert re.search(r"latency [\d.e+]+ ms, bandwidth [\d.]+ [MG]B/s", text)
    assert text.endswith("Passed.\n")
    work.assert_nothing_is_left()


@pytest.mark.linux
def test_it_fails_when_nothing_is_learnt_and_a_rank_drifts(work):
    work.write(
        "site/sitecustomize.py",
        """
        import os, sys

        def step(self):
            if os.environ["RANK"] == "2":
                self.param_groups[0]["params"][0].data.add_(0.001)

        def spoil():
            __import__("torch").optim.AdamW.step = step

        os.register_at_fork(after_in_child=spoil)
        """,
    )
    env = {"PYTHONPATH": "site", "TORCHCREW_DEVICE": "cpu"}
    report = Report(work.run("test", "-n", 3, "--json", env=env, status=1))
    assert report["version"] == 1 and len(report["ranks"]) == 3
    assert report.named("fail") == ["loss", "weights"]
    report.expect("weights", "fail", "rank 2 differ from rank 0's, by up to 0.06", "other hosts")
    assert report["figures"]["latency_seconds"] > 0 < report["figures"]["bytes_per_second"]


def test_a_run_that_cannot_start_points_to_doctor(work):
    report = Report(work.run("test", "--json", env={"GLOO_SOCKET_IFNAME": "^lo"}, status=1))
    report.expect("run", "fail", "GLOO_SOCKET_IFNAME", "torchcrew doctor")


@pytest.mark.gpu
def test_doctor_computes_on_the_accelerator(work):
    Report(work.run("doctor", "--json")).expect("accelerators", "ok", " x ")
