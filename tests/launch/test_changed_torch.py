"""A plain script still launches on a torch that lacks the private names which a launch uses."""

import pytest

PLAIN = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    time.sleep(1.2)  # The monitor takes a look.
    print(total.item())
    """
# torch itself needs some of these, and would have renamed them throughout.
RENAMED = """
    import sys, torch._dynamo.config, torch.distributed
    c10d, native = torch.distributed.distributed_c10d, torch._C._distributed_c10d
    for name in ("_dump_fr_trace", "_dump_nccl_trace", "_WorkerServer"):
        vars(native).pop(name, None)
    for module, name in [
        (c10d, "_new_process_group_helper"),
        (sys.modules["torch.distributed.rendezvous"], "_create_c10d_store"),
    ]:
        def other_signature(function):
            return lambda *args, **options: function(*args, **options)
        setattr(module, name, other_signature(getattr(module, name)))
    del torch._disable_dynamo

    class Broken:
        def find_spec(self, name, *_):
            if name == "torch.profiler._cupti_monitor" or name.startswith("torchcrew.models"):
                raise AttributeError(name)
    sys.meta_path.insert(0, Broken())
    """
NO_COMPILER = """
    import sys
    class Broken:
        def find_spec(self, name, *_):
            if name == "torch._dynamo":
                raise ModuleNotFoundError(name)
    sys.meta_path.insert(0, Broken())
    """


@pytest.mark.parametrize(
    ("module", "source", "options"),
    [("changed", RENAMED, ["--preload", "changed"]), ("sitecustomize", NO_COMPILER, [])],
    ids=["names", "the compiler"],
)
def test_a_plain_script_launches(work, module, source, options):
    work.write(f"site-packages/{module}.py", source)
    work.write("plain.py", PLAIN)
    words = "launch", "-n", 2, "--stall-after", 1, *options, "plain.py"
    done = work.run(*words, env={"PYTHONPATH": work.folder / "site-packages"})
    assert done.stdout == "2.0\n" * 2
    assert "Traceback" not in done.stderr
