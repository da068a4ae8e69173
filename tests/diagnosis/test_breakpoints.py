import pytest

from torchcrew.diagnosis.breakpoints import file_calls_breakpoint


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("breakpoint()", True),
        ("class A:\n    def f(self):\n        return [breakpoint() for _ in 'a']", True),
        ("print('#'); breakpoint ()", True),
        ("import builtins\nbuiltins.breakpoint()", True),
        ("HELP = 'put breakpoint() here to debug'", False),
        ('"""\nbreakpoint()\n"""', False),
        ("# breakpoint()", False),
        ("curve.breakpoint(3)", False),
        ("def f(breakpoint): return breakpoint()", False),
    ],
)
def test_only_a_call_counts(tmp_path, source, calls):
    (tmp_path / "a.py").write_text(source)
    assert file_calls_breakpoint(str(tmp_path / "a.py")) is calls
