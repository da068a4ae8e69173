"""The threads that watch a rank read its frames while it runs, and must leave no trace."""


def test_a_script_whose_garbage_gives_up_the_gil_is_not_crashed(work):
    work.write(
        "churn.py",
        """
        import gc, random, time

        class Cycle:
            def __init__(self):
                self.itself = self

            def __del__(self):
                time.sleep(0)  # As a tensor does when it is freed.

        def descend(depth):
            if depth:
                return descend(depth - 1)
            Cycle()
            time.sleep(0)

        random.seed(0)
        gc.set_threshold(50)
        for switch, wanted in [(gc.enable, True), (gc.disable, False)]:
            switch()
            end = time.monotonic() + (2.5 if wanted else 0.5)
            while time.monotonic() < end:
                descend(random.randrange(400))
                assert gc.isenabled() is wanted
        print("done")
        """,
    )
    assert work.run("launch", "-n", "2", "--no-fork", "churn.py").stdout.count("done") == 2


def test_a_function_frees_its_variables_as_it_returns(work):
    work.write(
        "free.py",
        """
        import time, weakref

        class File:
            pass

        class Work:
            wait = staticmethod(time.sleep)  # At a wait, the sampler asks the kernel too.

        def write():
            file, work = File(), Work()
            work.wait(0)
            return weakref.ref(file)

        late, end = 0, time.monotonic() + 3
        while time.monotonic() < end:
            late += write()() is not None
        print(f"{late} late;")
        """,
    )
    output = work.run("launch", "-n", "2", "--no-fork", "free.py").stdout
    assert output.replace("\n", "") == "0 late;" * 2
