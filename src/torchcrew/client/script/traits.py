"""What tells one run's launchers from another's, when they have no id.

The runs of a sweep differ in an argument, a variable or a file of settings. Hosts differ in many
variables and files too, so only those count that the command, its code or its settings name.
"""

import ast
import hashlib
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from torchcrew.client.script.finder import ModuleFinder
from torchcrew.client.script.source import origin_of, parse_quietly
from torchcrew.cluster.environment import bootstrap_variables, portable
from torchcrew.cluster.launchers import RANK_VARIABLES
from torchcrew.protocol.spec import EDITABLE, Command
from torchcrew.redaction import is_secret, redact, redact_command

_ORIGIN = ("USER", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_PLACE = r"(?:node|machine|host|pod)[-_]?(?:rank|index|idx|id|uid|name|ip|addr)|local[-_]addr"
_PLACE_OPTION = re.compile(rf"(?<![^\0 ])(-*(?:{_PLACE})[=\0 ])[^\0 ]*", re.IGNORECASE)
_OF_A_HOST = re.compile(
    rf"(?:\w+_)?(?:{_PLACE})|(?:PET|SM|SKYPILOT|TORCHX|TORCHCREW|NCCL|GLOO|CUDA|WANDB|LC)_\w+"
    r"|MASTER_(?:ADDR|PORT)|JOB_COMPLETION_INDEX|\w+_NUM_THREADS|(?:N|NUM_)?(?:PROC|GPU)S?_PER_NODE"
    r"|TERM|LANG",
    re.IGNORECASE,
)
_WORD = re.compile(r"[\w./~-]+")
_TEXTS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".env")
_MAYBE_DATA = (".json", ".txt", ".py", ".sh")  # They count in a command, or by their names.
_OF_SETTINGS = re.compile("conf|cfg|param|setting", re.IGNORECASE)
_NOT_OWN = {"", "torchcrew", *sys.stdlib_module_names}
_LARGEST_FILE, _MOST_BYTES, _MOST_FOLDERS = 1 << 20, 4 << 20, 200


def traits(command: Command, cwd: str, env: Mapping[str, str], *, numbered: bool) -> dict[str, str]:
    """Digests, by the words for each in a message. `numbered` hosts may have their own folders.

    They cross the network, so no secret goes into them.
    """
    here = re.compile(rf"(?<![\w./-]){re.escape(cwd)}(?![\w.-])")
    name = command.target if command.kind == "code" else os.path.basename(command.target)
    line = here.sub(".", "\0".join(redact_command([name, *command.args])))
    reader = _Reader(command, cwd)
    strings = reader.read_code(command, env.get("PYTHONPATH", ""))
    reader.read_named(line, given=True)
    reader.read_named(strings, given=False)
    named = {
        name: here.sub(".", value)
        for name, value in sorted(portable(env).items())
        if reader.names(name) and _may_be_a_setting(name, value)
    }
    reader.read_named("\0".join(named.values()), given=True)
    found = {name: env[name] for name in _ORIGIN if env.get(name)}
    found |= {} if numbered else {"folder": cwd}
    found |= {"command": _PLACE_OPTION.sub(r"\1", line)}
    found |= {f"{EDITABLE}the code": "\0".join(reader.code)}
    found |= {f"value of {name}": redact(value) for name, value in named.items()}
    found |= {"choice of the variables that its script names": " ".join(named)}
    found |= {what: redact(text) for what, text in reader.files.items()}
    return {
        ascii(what)[1:-1]: hashlib.sha256(ascii(text).encode()).hexdigest()
        for what, text in found.items()
    }


def _may_be_a_setting(name: str, value: str) -> bool:
    is_hosts = name in RANK_VARIABLES or name in _ORIGIN or _OF_A_HOST.fullmatch(name)
    is_folder = os.path.isabs(value) and not value.endswith(_TEXTS + _MAYBE_DATA)  # As SCRATCH.
    return not (
        is_hosts or is_folder or bootstrap_variables({name: value}) or is_secret(name, value)
    )


class _Reader:
    """Reads the user's own code, and the files of settings that it or they name."""

    def __init__(self, command: Command, cwd: str) -> None:
        self.code: list[str] = []
        self.files: dict[str, str] = {}
        self._cwd, self._folders = cwd, dict.fromkeys((cwd, command.folder(cwd)))
        self._words: set[str] = set()
        self._seen: set[str] = set()
        self._budget = _MOST_BYTES

    def names(self, variable: str) -> bool:
        """A prefix counts too, as in f"APP_{name}"."""
        prefixes = (variable[: found.end()] for found in re.finditer("(?<=.)_", variable))
        return not self._words.isdisjoint((variable, *prefixes))

    def read_code(self, command: Command, python_path: str) -> str:
        """Returns its strings. Comments and names do not count, as they open nothing."""
        finder = ModuleFinder.for_command(command, self._cwd, python_path)
        modules: deque[str] = deque()
        named: list[str] = []

        def take(text: str, package: str) -> None:
            self.code.append(text)
            imports, strings = _imports_and_strings(text, package)
            modules.extend(imports)
            named.extend([*strings, *(each for each in imports if "dotenv" in each)])

        if command.kind == "module":
            modules += (command.target, f"{command.target}.__main__")
        else:
            path = os.path.join(self._cwd, command.target)
            take(command.target if command.kind == "code" else self._read(path), "")
        while modules:
            name = modules.popleft()
            if "." in name:
                modules.append(name.rpartition(".")[0])
            top = name.partition(".")[0]
            is_own = top not in _NOT_OWN and finder.is_own(top)
            path = (spec.origin or "") if is_own and (spec := finder.find(name)) else ""
            if path.endswith(".py") and (text := self._read(path)):
                take(text, finder.package_of(name))
        return "\0".join(named)

    def read_named(self, text: str, *, given: bool) -> None:
        """`given` says that the text is the user's input to this launch."""
        texts = deque([(text, given)])
        while texts:
            text, given = texts.popleft()
            self._words.update(re.findall(r"\w+", text))
            for word in dict.fromkeys(_WORD.findall(text)):
                for name, path in self._settings_at(word, given):
                    if content := self._read(path):
                        # What only the code names may be its output, such as hparams.yaml.
                        self.files.setdefault(("text in " if given else EDITABLE) + name, content)
                        texts.append((content, False))

    def _settings_at(self, word: str, given: bool) -> Iterator[tuple[str, str]]:
        is_plainly = _OF_SETTINGS.search(os.path.basename(word.rstrip("/")))
        suffixes = _TEXTS + _MAYBE_DATA if given or is_plainly else _TEXTS
        if "dotenv" in word:  # The package knows the file's name.
            word = ".env"
        for folder in self._folders if is_plainly or word.endswith(suffixes) else ():
            path = os.path.join(folder, os.path.expanduser(word))
            if word.endswith(suffixes):
                yield word, path
            for parent, inner, names in islice(os.walk(path), _MOST_FOLDERS):  # As Hydra's conf.
                inner.sort()
                for name in sorted(each for each in names if each.endswith(_TEXTS)):
                    yield word + os.path.join(parent, name)[len(path) :], f"{parent}/{name}"

    def _read(self, path: str) -> str:
        """Empty for a file that has been read, or that is missing, large or no text."""
        is_new = (path := os.path.normpath(path)) not in self._seen
        self._seen.add(path)
        with suppress(OSError, ValueError):
            size = os.path.getsize(path)
            if is_new and os.path.isfile(path) and size <= min(_LARGEST_FILE, self._budget):
                with open(path, "rb") as file:
                    content = file.read()
                self._budget -= size
                return "" if b"\0" in content else os.fsdecode(content)
        return ""


def _imports_and_strings(text: str, package: str) -> tuple[list[str], list[str]]:
    """Also imports under a condition, which a variable may decide. No docstrings."""
    try:
        nodes: list[ast.AST] = [parse_quietly(os.fsencode(text))]
    except (SyntaxError, ValueError, RecursionError):  # It may be a shell script.
        return [], [re.sub(r"(?m)^[ \t]*#.*", "", text)]
    imports, strings = [], []
    while nodes:
        match node := nodes.pop():
            case ast.Import():
                imports += [each.name for each in node.names]
            case ast.ImportFrom():
                imports += [f"{origin_of(node, package)}.{each.name}" for each in node.names]
            case ast.Constant(str(string)):
                strings.append(string)
            case ast.Name() | ast.Expr(ast.Constant()):
                pass
            case _:
                nodes += ast.iter_child_nodes(node)
    return imports, strings
