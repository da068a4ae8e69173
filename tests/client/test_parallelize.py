"""@parallelize in a plain `python script.py`, on ranks of its own."""

import json
import multiprocessing
import signal
import sys

import pytest

import torchcrew as tc
from tests.support.commands import Workplace

SCRIPT = """
import json, multiprocessing, os, threading
import torch, torch.distributed as dist
import torchcrew as tc

def make_model():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

def use_torch():
    weights = torch.ones(400, 400, requires_grad=True)
    (weights @ weights).sum().backward()
    return weights.grad[0, 0].item()

@tc.parallelize(2, all_results=True)
def look():
    return {
        "rank": tc.get_rank(),
        "pid": os.getpid(),
        "template": os.getppid(),
        "placed": [str(tc.get_device()), dist.get_backend_config()],
        "gradient": use_torch(),
        "random": torch.rand(1).item(),
        "variable": os.environ.get("COLOUR"),
        "folder": os.path.basename(os.getcwd()),
    }

@tc.parallelize(2)
def load():
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=LIST)
    epochs = [list(loader) for _ in range(3)]
    return epochs, multiprocessing.get_start_method(), multiprocessing.current_process().daemon

# Only a fork can hand a lambda to a worker.
LIST = (lambda batch: batch) if multiprocessing.get_all_start_methods()[0] == "fork" else list

@tc.parallelize(3)
def train(model, strategy):
    model = tc.wrap_model(model or make_model(), strategy=strategy)
    model(torch.randn(4, 2)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model

@tc.parallelize(2)
def fail():
    if tc.get_rank() == 1:
        raise ValueError("bad batch")
    tc.barrier()

@tc.parallelize
def alone():
    return os.getpid(), tc.get_world_size(), dist.is_initialized()

@tc.parallelize(2)
def double(tensor):
    return tc.all_reduce(tensor)

def failure(function, *args):
    try:
        function(*args)
    except tc.RunFailed as error:
        return {**vars(error), "text": str(error)}

if __name__ == "__main__":
    torch.set_num_threads(2)
    seen = {"pid": os.getpid(), "gradient": use_torch(), "alone": alone(), "first": look()}
    seen["failure"] = failure(fail)
    os.environ["COLOUR"] = "red"
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    seen["second"] = look()
    seen["load"] = load()
    model = make_model()
    before = model[0].weight.clone()
    trained = train(model, "ddp")
    seen["trained"] = [
        type(trained).__name__,
        torch.equal(trained[0].weight, before),
        list(trained(torch.randn(5, 2)).shape),
    ]
    seen["sharded"] = failure(train, None, "fsdp")
    seen["large"] = double(torch.ones(1_000_000)).sum().item()
    seen["threads"] = []
    threads = [
        threading.Thread(target=lambda n=n: seen["threads"].append(double(n))) for n in (1, 2)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    seen["last"] = look()
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("caller"))
    place.write("script.py", SCRIPT)
    yield place, place.execute([sys.executable, "script.py"], {"CUDA_VISIBLE_DEVICES": ""}, 170)
    place.close()


@pytest.fixture
def seen(caller):
    _, done = caller
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_ranks_use_torch_after_the_caller_has_and_are_not_its_forks(seen):
    assert [(each["rank"], each["gradient"]) for each in seen["first"]] == [(0, 800), (1, 800)]
    assert seen["pid"] not in [each[key] for each in seen["first"] for key in ("pid", "template")]


def test_without_enough_accelerators_the_ranks_use_cpu_and_gloo(seen):
    for device, backend in (each["placed"] for each in seen["first"]):
        assert device == "cpu"
        assert "cpu:gloo" in backend


def test_the_default_without_accelerators_is_a_call_in_this_process(seen):
    assert seen["alone"] == [seen["pid"], 1, False]


def test_later_calls_get_fresh_ranks_from_the_same_template(seen):
    ranks = [*seen["first"], *seen["second"], *seen["last"]]
    assert len({each["template"] for each in ranks}) == 1
    assert len({each["pid"] for each in ranks}) == len({each["random"] for each in ranks}) == 6


def test_a_call_has_the_present_environment_and_folder(seen):
    assert seen["first"][1]["variable"] is None
    assert (seen["second"][1]["variable"], seen["second"][1]["folder"]) == ("red", "elsewhere")


def test_a_failure_raises_the_report(seen):
    failure = seen["failure"]
    assert (failure["rank"], failure["exit_code"]) == (1, 1)
    first, *rest = failure["text"].splitlines()
    assert first == f"Root cause: rank 1 on {failure['host']} raised ValueError: bad batch"
    assert '    raise ValueError("bad batch")' in rest
    assert "torchcrew/rank" not in failure["text"]


def test_ranks_are_ordinary_interpreters_for_loader_workers(seen):
    default = multiprocessing.get_all_start_methods()[0]
    assert seen["load"] == [[[[0], [1], [2], [3]]] * 3, default, False]


def test_a_wrapped_model_comes_back_trained_and_unwrapped(seen):
    assert seen["trained"] == ["Sequential", False, [5, 2]]


def test_a_sharded_model_cannot_come_back_and_the_error_says_what_can(seen):
    assert "full_state_dict" in seen["sharded"]["text"].splitlines()[0]


def test_large_values_travel_both_ways(seen):
    assert seen["large"] == 2_000_000


def test_threads_take_turns(seen):
    assert sorted(seen["threads"]) == [2, 4]


def test_the_template_goes_away_with_its_caller(caller):
    caller[0].assert_nothing_is_left(timeout=0)


def test_ctrl_c_ends_a_call_and_kill_9_of_the_caller_leaves_nothing(work):
    work.write(
        "script.py",
        """
        import os, time
        import torchcrew as tc

        @tc.parallelize(2)
        def wait(word):
            print(word, os.getppid())
            time.sleep(600)

        if __name__ == "__main__":
            try:
                wait("first")
            except KeyboardInterrupt:
                wait("second")
        """,
    )
    caller = work.start("script.py", program=[sys.executable])
    caller.expect("first", 2)
    caller.process.send_signal(signal.SIGINT)
    caller.expect("second", 2)
    caller.process.kill()
    caller.wait()
    assert len({line.split()[1] for line in caller.out.splitlines()}) == 1
    work.assert_nothing_is_left(timeout=20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size=0 must be a whole number"),
        ({"world_size": "2"}, "world_size='2' must be a whole number"),
        ({"world_size": True}, "world_size=True must be a whole number"),
        ({"backend": "glue"}, "glue"),
        ({"job": "job.json"}, "job='job.json' must be a Job"),
    ],
)
def test_bad_options_are_refused_where_they_are_written(options, message):
    with pytest.raises(tc.TorchcrewError, match=message):
        tc.parallelize(**options)


def test_generators_and_coroutines_are_refused():
    def batches():
        yield 1

    async def fetch():
        pass

    for function in (batches, fetch):
        with pytest.raises(tc.TorchcrewError, match=f"{function.__name__} must return its result"):
            tc.parallelize(2)(function)


def test_wrong_arguments_raise_as_in_a_plain_call():
    @tc.parallelize(2)
    def train(lr):
        pass

    with pytest.raises(TypeError, match=r"train\(\) missing a required argument: 'lr'"):
        train()
