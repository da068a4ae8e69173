"""A preloaded package must look to a script as it does when the script's own import runs it."""

import json
import sys

import pytest

from tests.support.commands import Workplace

pytestmark = pytest.mark.linux

PACKAGES = {
    "loud/__init__.py": """
        import atexit, os, sys, warnings
        import quiet
        print("loud is here")
        warnings.warn("loud is old", DeprecationWarning, stacklevel=2)
        warnings.filterwarnings("ignore", "muted")
        os.environ.setdefault("LOUD_VERSION", "1")
        atexit.register(print, "loud leaves")
        class Buffer:
            text = ""
            def __del__(self, write=sys.stdout.write):
                write(self.text)
        buffer = Buffer()
        def __getattr__(name):
            if name != "Late":
                raise AttributeError(name)
            from loud.late import Late
            globals()["Late"] = Late
            return Late
    """,
    "loud/late.py": "class Late: pass",
    "quiet.py": "import os\nLEVEL = os.environ.get('QUIET_LEVEL')\nWHERE = 'installed'",
    "drawer.py": "from random import choice, random\nFIRST = random()\nREST = [choice('ab')]",
    "chatty.py": "import logging\nlogging.getLogger('chatty').info('%d threads', 2)",
    "polite.py": """
        import logging
        log = logging.getLogger("polite")
        if not logging.getLogger().hasHandlers():
            log.addHandler(logging.StreamHandler())
            log.propagate = False
    """,
    "base.py": "def scale(x): return x\nclass Layer: factor = 1",
    "scaled.py": "from base import scale as times\ndef run(): return times(3)",
    "layers.py": "import base\nclass Dense(base.Layer): pass",
    "activations.py": "from torch.nn.functional import relu",
    "patcher.py": """
        import functools, base, torch.nn.functional as F
        base.scale = functools.wraps(base.scale)(lambda x: 2 * x)
        class Layer: factor = 2
        base.Layer, F.relu = Layer, lambda x: "patched"
    """,
    "eager.py": "from loud import Late",
    "walker.py": """
        import os
        SEEN = {name: value for name, value in os.environ.items() if name.startswith("WALKER_")}
    """,
    "dice/__init__.py": """
        import os, random, time, uuid
        import numpy, torch
        from dice.ids import RUN, FOLDER, TOKEN
        class Holder:
            def __init__(self):
                self.python, self.numpy = random.Random(), numpy.random.default_rng()
                self.torch = torch.Generator()
                self.torch.seed()
        holder = Holder()
        OWNER = f"process {os.getpid()}"
        STARTED = time.time()
        own = [
            *(holder.python.random, holder.numpy.random, numpy.random.RandomState().rand),
            random.Random(time.time()).random,
            random.Random(os.getpid()).random,
            numpy.random.RandomState(int(time.time())).rand,
            numpy.random.default_rng(int.from_bytes(os.urandom(4), "little")).random,
            lambda: torch.rand(1, generator=holder.torch, dtype=torch.float64).item(),
        ]
        generator = torch.Generator().manual_seed(7)
        fixed = [
            *(random.Random(7).random, numpy.random.RandomState(7).rand),
            numpy.random.default_rng(2**100).random,
            lambda: torch.rand(1, generator=generator).item(),
        ]
    """,
    "dice/ids.py": """
        import secrets, uuid
        RUN = uuid.uuid4().hex[:12]
        FOLDER = f"runs/{RUN}"
        TOKEN = secrets.token_hex()
    """,
}
PRELOAD = "scaled,layers,activations,loud,chatty,polite,eager,drawer,walker,dice"


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("preloaded"))
    for name, source in PACKAGES.items():
        place.write(f"site-packages/{name}", source)
    env = {"PYTHONPATH": place.folder / "site-packages"}
    place.run("serve", "-n", 2, "--preload", PRELOAD, env=env)
    yield place, env
    place.close()


@pytest.fixture
def compare(_served, request):
    """Runs a script in Python and in a rank, which must print the same. Returns the rank's run."""
    place, env = _served

    def compare(source, forked=True):
        script = place.write(f"{request.node.originalname}.py", source)
        plain = place.execute([sys.executable, script], env=env)
        done = place.run("run", "-n", 1, script, env=env, status=plain.returncode)
        assert done.stdout == plain.stdout
        assert not forked or done.stderr == plain.stderr
        return done

    return compare


def test_an_import_has_its_effects_when_the_script_comes_to_it(compare):
    done = compare(
        """
        import atexit, importlib.util, os, sys, warnings
        def look():
            modules = sorted({"loud", "loud.late", "quiet", "eager"} & set(sys.modules))
            print(modules, os.getenv("LOUD_VERSION"), warnings.filters[0][0])
        atexit.register(print, "the script leaves")
        print(importlib.util.find_spec("loud").origin)
        look()
        import loud
        look()
        warnings.warn("muted")
        print(sys.modules[loud.Late.__module__].__name__)
        look()
        loud.buffer.text = "flushed"
        """
    )
    assert "DeprecationWarning: loud is old" in done.stderr
    assert done.stdout.endswith("loud leaves\nthe script leaves\nflushed")


def test_a_package_that_the_script_does_not_import_has_no_effect(compare):
    done = compare("import os, quiet, warnings; print(os.getenv('LOUD_VERSION'), warnings.filters)")
    assert "loud" not in done.stdout


def test_what_was_already_loaded_in_the_template_comes_with_its_importer(compare):
    code = "import eager, sys; print('loud.late' in sys.modules, 'quiet' in sys.modules)"
    assert "True True" in compare(code).stdout


def test_an_import_draws_from_the_generator_that_the_script_has_seeded(compare):
    compare("import random; random.seed(0); import drawer; print(drawer.FIRST, random.random())")


@pytest.mark.parametrize("level", ["INFO", "WARNING"])
def test_logging_that_is_set_up_above_an_import_gets_its_records(compare, level):
    done = compare(f"import logging; logging.basicConfig(level='{level}'); import chatty")
    assert done.stderr == ("INFO:chatty:2 threads\n" if level == "INFO" else "")


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_a_filter_above_an_import_judges_its_warning(compare, action):
    done = compare(
        f"""
        import warnings
        warnings.simplefilter("{action}")
        try:
            import loud
        except DeprecationWarning as error:
            print("caught", error)
        """
    )
    assert ("caught loud is old" in done.stdout) == (action == "error")


def test_a_variable_that_comes_by_surprise_has_the_module_imported_again(compare):
    done = compare(
        """
        import os
        print("once")
        getattr(os, "environ").update(QUIET_LEVEL="3", WALKER_SPEED="4")
        import loud, walker
        print(loud.quiet.LEVEL, walker.SEEN)
        """,
        forked=False,
    )
    assert "3 {'WALKER_SPEED': '4'}" in done.stdout
    assert "the script has set QUIET_LEVEL, so the preloaded loud is imported again" in done.stderr


def test_a_package_finds_the_logging_that_is_set_up_above_its_import(compare):
    setup = "import logging, sys; logging.basicConfig(stream=sys.stdout)\n"
    use = "import polite; polite.log.error('lost?'); print(len(polite.log.handlers))"
    assert compare(use).stdout == "1\n"
    assert compare(setup + use, forked=False).stdout == "ERROR:polite:lost?\n0\n"


def test_a_path_that_comes_by_surprise_has_its_effect(compare, _served):
    _served[0].write("vendor/quiet.py", "WHERE = 'vendored'")
    code = (
        "import sys; getattr(sys, 'path').insert(0, 'vendor'); import loud; print(loud.quiet.WHERE)"
    )
    assert "vendored" in compare(code, forked=False).stdout


def test_a_module_takes_what_a_package_of_the_ranks_own_has_replaced(compare):
    code = """
        import importlib
        importlib.import_module("patcher")
        import activations, layers, scaled
        print(scaled.run(), layers.Dense.factor, activations.relu(0))
        """
    done = compare(code, forked=False)
    assert done.stdout == "6 2 patched\n" and "patcher has replaced base.scale" in done.stderr
    assert compare(code, forked=False).stdout == done.stdout


def test_generators_ids_and_times_are_each_ranks_own_and_constant_seeds_stay(_served):
    place, env = _served
    place.write(
        "draw.py",
        """
        import json, os, time
        before = time.time()
        import dice
        assert dice.OWNER == f"process {os.getpid()}" and before <= dice.STARTED
        assert dice.FOLDER == f"runs/{dice.RUN}" == f"runs/{dice.ids.RUN}"
        own = [dice.RUN, dice.TOKEN, *(draw() for draw in dice.own)]
        print(json.dumps([id(dice), own, [draw() for draw in dice.fixed]]))
        """,
    )
    lines = [
        line for _ in range(2) for line in place.run("run", "draw.py", env=env).stdout.split("\n")
    ]
    addresses, own, fixed = zip(*map(json.loads, filter(None, lines)), strict=True)
    assert addresses[0] == addresses[1]  # The ranks have one copy of the package.
    assert [len(set(values)) for values in zip(*own, strict=True)] == [4] * 10
    assert fixed == (fixed[0],) * 4 and fixed[0][0] == 0.32383276483316237
