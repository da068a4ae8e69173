"""@parallelize in a real Jupyter kernel. All cells share one, as a user's do."""

import sys
import textwrap
from dataclasses import dataclass

import pytest
from jupyter_client import KernelManager

from tests.support.commands import Workplace


@dataclass
class Cell:
    stdout: str = ""
    stderr: str = ""
    error: str = ""


class Notebook:
    def __init__(self, place):
        self.place = place
        self.kernel = KernelManager(
            transport="ipc", connection_file=str(place.folder / "kernel.json")
        )
        self.kernel.kernel_spec.argv[0] = sys.executable
        env = place.environment({"IPYTHONDIR": place.folder / "ipython"})
        self.kernel.start_kernel(cwd=place.folder, env=env)
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, source, when=None, then=None):
        """What the cell shows. `then` is called once it has shown the text `when`."""
        cell = Cell()

        def on_output(message):
            nonlocal then
            content = message["content"]
            if message["msg_type"] == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif message["msg_type"] == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
            if then and when in cell.stdout + cell.stderr:
                action, then = then, None
                action()

        self.client.execute_interactive(
            textwrap.dedent(source), output_hook=on_output, stop_on_error=False, timeout=120
        )
        return cell

    def close(self):
        self.client.stop_channels()
        if self.kernel.has_kernel:
            self.kernel.shutdown_kernel()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("notebook"))
    opened = Notebook(place)
    assert opened.run("import os, sys, time, torchcrew as tc") == Cell()
    yield opened
    try:
        opened.close()
        place.assert_nothing_is_left(timeout=20)
    finally:
        place.close()


def test_output_is_shown_in_the_cell_that_made_the_call(notebook):
    definition = """
        @tc.parallelize(2)
        def greet(word):
            print(word, tc.get_rank())
            tc.log("warned", file=sys.stderr)
        """
    assert notebook.run(definition) == Cell()
    for word in ("hello", "grüezi"):
        cell = notebook.run(f"print('before'); greet({word!r}); print('after')")
        before, *lines, after = cell.stdout.splitlines()
        assert (before, sorted(lines), after) == ("before", [f"{word} 0", f"{word} 1"], "after")
        assert (cell.stderr, cell.error) == ("warned\n", "")


def test_a_cells_classes_come_back_as_themselves_and_can_be_redefined(notebook):
    notebook.run("""
        import torch

        @tc.parallelize(2)
        def build():
            net = tc.wrap_model(Net())
            net(torch.ones(1, 1)).sum().backward()
            torch.save(tc.unwrap(net), f"net{tc.get_rank()}.pt")
            return net, net(torch.zeros(1, 1)).item()
        """)
    for offset in (1, 2):
        notebook.run(f"""
            class Net(torch.nn.Linear):
                def __init__(self):
                    super().__init__(1, 1, bias=False)

                def forward(self, x):
                    return super().forward(x) + {offset}
            """)
        cell = notebook.run("net, value = build(); print(type(net) is Net, value)")
        assert cell == Cell(f"True {offset}.0\n")


@pytest.mark.parametrize(
    "method", ["fork", pytest.param("forkserver", marks=pytest.mark.integration)]
)
def test_a_cells_dataset_reaches_loader_workers(notebook, method):
    cell = notebook.run(f"""
        class Squares:
            def __len__(self):
                return 3

            def __getitem__(self, index):
                return index**2

        @tc.parallelize(2)
        def load():
            from torch.utils.data import DataLoader

            loader = DataLoader(Squares(), num_workers=1, multiprocessing_context={method!r})
            return [int(each) for each in loader]

        print(load())
        """)
    assert cell == Cell("[0, 1, 4]\n")


def test_a_failure_shows_the_cells_line(notebook):
    cell = notebook.run("""
        @tc.parallelize(2)
        def fail():
            return 1 / (1 - tc.get_rank())

        fail()
        """)
    assert cell.error.startswith("RunFailed: Root cause: rank 1 on ")
    assert "return 1 / (1 - tc.get_rank())" in cell.error


def test_an_unpicklable_global_is_named(notebook):
    cell = notebook.run("""
        numbers = (n for n in range(3))
        tc.parallelize(2)(lambda: next(numbers))()
        """)
    assert "the global 'numbers' of <lambda>(), a generator, cannot be sent" in cell.error


def test_an_interrupt_ends_the_ranks_and_keeps_the_template(notebook):
    notebook.run("""
        import psutil

        template = tc.parallelize(2)(os.getppid)()

        @tc.parallelize(2)
        def hang():
            if tc.get_rank() == 0:
                print("waiting")
                time.sleep(600)
            tc.barrier()
        """)
    cell = notebook.run("hang()", when="waiting", then=notebook.kernel.interrupt_kernel)
    assert cell.error.startswith("KeyboardInterrupt")
    assert notebook.run("print(psutil.Process(template).children())") == Cell("[]\n")
    assert notebook.run("print(tc.parallelize(2)(os.getppid)() == template)") == Cell("True\n")


def test_a_breakpoint_in_a_cell_is_reached_from_a_terminal(notebook):
    talks = []

    def debug():
        talks.append(notebook.place.run("debug", input="attach 1\nlist\np secret\ncontinue\n"))

    source = """
        @tc.parallelize(2)
        def inspect():
            secret = 40 + tc.get_rank()
            if tc.get_rank() == 1:
                breakpoint()
            return tc.all_reduce(secret)

        print(inspect())
        """
    cell = notebook.run(source, when="torchcrew debug", then=debug)
    assert (cell.stdout, cell.error) == ("81\n", "")
    assert "return tc.all_reduce(secret)" in talks[0].stdout
    assert "(Pdb) 41\n" in talks[0].stdout
