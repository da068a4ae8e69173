"""How functions, arguments and results travel. A served job spares each case an import of torch."""

import sys
import textwrap
import threading

import pytest

import torchcrew as tc
from tests.client.workplace import HEADER, python


def test_a_scripts_functions_methods_and_closures_run_and_return_its_own_classes(warm):
    done = python(
        warm,
        """
        import dataclasses, enum, functools, pickle, sys

        SETTING = []
        SETTING.append(tc.get_rank() if __name__ != "__main__" else "caller")

        class Kind(enum.Enum):
            GOOD = 1

        @dataclasses.dataclass
        class Config:
            lr: float
            kind: Kind = Kind.GOOD

        def tenfold(function):
            @functools.wraps(function)
            def wrapper(*args):
                return 10 * function(*args)
            return wrapper

        @on_job
        def halve(config, *, by=2):
            return pickle.loads(pickle.dumps(Config(config.lr / by)))

        @on_job
        def surroundings():
            return SETTING, sys.argv[1:], inner()

        @on_job
        @tenfold
        def inner():
            return tc.get_world_size()

        class Trainer:
            steps = 5

            @on_job
            def fit(self):
                self.steps *= tc.get_world_size()
                return self

            @classmethod
            @on_job
            def make(cls):
                return cls()

            @staticmethod
            @on_job
            def size():
                return tc.get_world_size()

        def closure(factor):
            class Local:
                pass

            @on_job
            def scaled():
                return Local(), factor * tc.get_world_size()

            made, value = scaled()
            return type(made) is Local, value

        def later():
            return tc.get_world_size()

        if __name__ == "__main__":
            assert halve(Config(1.0), by=4) == Config(0.25)
            assert surroundings() == ([0], ["--lr", "3"], 20)
            trainer = Trainer()
            assert (type(trainer.fit()), trainer.fit().steps, trainer.steps) == (Trainer, 10, 5)
            assert (type(Trainer.make()), Trainer.size()) == (Trainer, 2)
            assert closure(4) == (True, 8)
            assert on_job(functools.partial(halve, by=8))(Config(1.0)) == Config(0.125)
            later = on_job(tenfold(later))
            assert later() == 20

            class Guarded:
                pass

            assert type(on_job(lambda: Guarded())()) is Guarded
            on_three = tc.parallelize(3, job=tc.job_load(), all_results=True)
            assert on_three(tc.get_rank)() == [0, 1, 2]
            print("done")
        """,
        words=["script.py", "--lr", "3"],
    )
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_a_modules_function_needs_no_guard_and_a_package_keeps_its_relative_imports(warm):
    warm.write("kit/__init__.py", "")
    warm.write("kit/parts.py", HEADER + "@on_job\ndef size():\n    return tc.get_world_size()\n")
    assert python(warm, "from kit.parts import size\nprint(size())").stdout == "2\n"
    source = """
        from .parts import size

        @on_job
        def main():
            return size() + 1

        if __name__ == "__main__":
            print(main())
        """
    assert python(warm, source, name="kit/train.py", words=["-m", "kit.train"]).stdout == "3\n"


def test_python_c_sends_its_definitions_as_they_are_at_each_call(warm):
    source = """
        for answer in ("old", "new"):
            class Net:
                word = answer

            @on_job
            def build():
                return Net(), Net.word

            net, word = build()
            print(type(net) is Net, word)
        """
    done = warm.execute([sys.executable, "-c", HEADER + textwrap.dedent(source)])
    assert (done.stdout, done.stderr) == ("True old\nTrue new\n", "")


@pytest.mark.integration
def test_ranks_that_are_not_forked_get_the_call_too(work):
    work.run("serve", "-n", 2, "--no-fork")
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Total:
            value: int

        @on_job
        def add(total):
            return Total(tc.all_reduce(total.value))

        if __name__ == "__main__":
            assert add(Total(2)) == Total(4)
        """
    assert python(work, source).stderr == ""


def test_under_a_launcher_it_is_a_plain_call(warm):
    warm.write(
        "script.py",
        """
        import os
        import torchcrew as tc

        @tc.parallelize(8, all_results=True)
        def where():
            return tc.get_rank(), os.getpid()

        ranks = where()
        print([rank for rank, _ in ranks], ranks[tc.get_rank()][1] == os.getpid())
        """,
    )
    assert warm.run("run", "script.py").stdout == "[0, 1] True\n" * 2


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("train()", "train"),
        ("if __name__ == '__main__':\n    train()\ntc.job_load().stop()", "stop"),
        ("if __name__ == '__main__':\n    train()\ntc.job_load().run_spmd()", "run_spmd"),
        ("if __name__ == '__main__':\n    train()\ntc.serve([])", "serve"),
    ],
)
def test_a_missing_guard_is_named_and_costs_no_job(warm, source, name):
    done = python(warm, f"@on_job\ndef train():\n    pass\n{source}", status=1)
    assert f"{name}() is called whenever its script is imported" in done.stderr
    assert 'if __name__ == "__main__":' in done.stderr
    assert "ready" in warm.run("status").stdout


def test_mistakes_in_the_ranks_are_explained(warm):
    done = python(
        warm,
        """
        import sys, threading

        @on_job
        def needs_args():
            return args

        @on_job
        def locks():
            return threading.Lock()

        @on_job
        def exits(code):
            sys.exit(code)

        class Odd(Exception):
            def __init__(self, one, two):
                super().__init__(one)

        if __name__ == "__main__":
            args = 1
            try:
                on_job(lambda: Odd(1, 2))()
            except tc.TorchcrewError as error:
                print(error)
            for call in (needs_args, locks, lambda: exits(0), lambda: exits(7)):
                try:
                    call()
                except tc.RunFailed as error:
                    print(error.exit_code, str(error).splitlines()[0])
        """,
    )
    odd, guarded, unpicklable, left, failed = done.stdout.splitlines()
    assert odd.startswith("the function's result cannot be rebuilt in the caller: Odd.__init__")
    assert "'args' is not defined. The script sets it under its __main__ guard" in guarded
    assert "the function's result, a lock, cannot be sent back" in unpicklable
    assert left == "1 Rank 0 exited before the function returned."
    assert failed.startswith("7 Root cause: rank ")


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    notebook = {"__name__": "__main__", "LOCK": lock}
    exec(
        "def direct(): return [LOCK for _ in 'a']\n"
        "class Net:\n"
        "    def forward(self): return LOCK\n"
        "def indirect(): return Net()\n",
        notebook,
    )

    def train(lr, data=None, *more, **named):
        pass

    def enclosing():
        return lock

    cases = {
        "argument 'data' of train(), a lock,": lambda run: run(train)(1, lock),
        "argument 'data' of train(), a list,": lambda run: run(train)(1, data=[lock]),
        "argument 2 of train()": lambda run: run(train)(1, 2, lock),
        "argument 'extra' of train()": lambda run: run(train)(1, extra=lock),
        "enclosing variable 'lock' of enclosing()": lambda run: run(enclosing)(),
        "global 'LOCK' of direct()": lambda run: run(notebook["direct"])(),
        "global 'LOCK' of forward()": lambda run: run(notebook["indirect"])(),
    }
    for expected, call in cases.items():
        with pytest.raises(tc.TorchcrewError, match="cannot be sent to the ranks") as caught:
            call(tc.parallelize(2))
        assert expected in str(caught.value)
