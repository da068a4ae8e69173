"""Whether code calls breakpoint(), told from its bytecode, so that no mere mention counts."""

import warnings
from contextlib import suppress
from types import CodeType


def calls_breakpoint(code: CodeType) -> bool:
    if "breakpoint" in code.co_names:
        import dis

        previous = None
        for each in dis.get_instructions(code):
            is_builtin = each.opname in ("LOAD_GLOBAL", "LOAD_NAME") or previous == "builtins"
            if is_builtin and each.argval == "breakpoint":
                return True
            previous = each.argval
    return any(calls_breakpoint(each) for each in code.co_consts if isinstance(each, CodeType))


def file_calls_breakpoint(path: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:
        if b"breakpoint" in (source := file.read()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The file's import has shown them.
                return calls_breakpoint(compile(source, path, "exec", dont_inherit=True))
    return False
