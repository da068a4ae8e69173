"""What the template keeps of its imports' work must give what the work itself gives."""

import json
import sys

import pytest

pytestmark = pytest.mark.linux

# It stands in for transformers, whose lister reads each source in a folder.
LISTER = """
    import os
    def create_import_structure_from_path(module_path):
        print("listing")
        with open(os.path.join(module_path, "model.py")) as file:
            return {frozenset(): {"model": {file.read()}}}
"""
PROGRAM = """
    import contextlib, dataclasses, json, os, re, sys, warnings
    from torchcrew.template.shortcuts import Results, taking_shortcuts
    results = Results()
    plain = contextlib.nullcontext(lambda name: None)
    with plain if "plain" in sys.argv else taking_shortcuts(results) as on_module:
        from transformers.utils import import_utils
        on_module(import_utils.__name__)
        (listed,) = import_utils.create_import_structure_from_path("models").values()
        kinds = [dataclasses.make_dataclass("A", [f"x{n // 2}"], frozen=True) for n in range(60)]
        patterns = [re.compile(text, re.I) for text in (r"(?P<a>é+)(\\d)", rb"(?s)[^b].")]
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            re.compile("[[a]")
        try:
            re.compile("(")
        except re.error as error:
            failure = str(error)
        paths = ("linked/model.py", "linked/../models/model.py", "alias.py", "linked/missing.py")
        resolved = [os.path.realpath(f"{os.getcwd()}/{path}") for path in paths]
    results.save()
    print(json.dumps([
        list(listed["model"]), repr(kinds[59](3)), kinds[0](1) == kinds[0](1),
        kinds[0].__init__.__code__ is kinds[1].__init__.__code__, "exec" in vars(dataclasses),
        repr(patterns), patterns[0].match("éÉ4").groupdict(), bool(patterns[1].match(b"a\\n")),
        [(each.filename, each.lineno, str(each.message)) for each in warned], failure,
        resolved,
    ]))
"""


def test_kept_results_are_pythons_own_and_follow_an_edit_and_survive_damage(work):
    work.write("transformers/__init__.py", "")
    work.write("transformers/utils/import_utils.py", LISTER)
    model, script = work.write("models/model.py", "Bert"), work.write("imports.py", PROGRAM)
    (work.folder / "linked").symlink_to("models")
    (work.folder / "alias.py").symlink_to("linked/model.py")

    def run(*words):
        env = {"XDG_STATE_HOME": work.folder / "state"}
        *listings, found = work.execute(
            [sys.executable, script, *words], env=env
        ).stdout.splitlines()
        return len(listings), json.loads(found)

    _, expected = run("plain")
    assert (run(), run()) == ((1, expected), (0, expected))
    (kept,) = work.folder.glob("state/torchcrew/compiled/*")
    kept.write_bytes(kept.read_bytes().replace(b"Bert", b"Bart"))
    assert run() == (1, expected)
    (work.folder / model).write_text("Llama")
    assert run() == (1, [["Llama"], *expected[1:]])
