"""What is read from a script's text before any rank starts."""

import ast

import pytest

from torchcrew.client.script.source import device_masks, importable_names


@pytest.mark.parametrize(
    ("test", "is_guard"),
    [
        ('__name__ == "__main__"', True),
        ('"__main__" == __name__', True),
        ('__name__ == "__main__" and len(sys.argv) > 1', True),
        ('__name__ != "__main__"', False),
        ('Model.__name__ == "Net"', False),
    ],
)
def test_only_the_comparison_with_main_hides_a_definition_from_an_import(test, is_guard):
    names = importable_names(ast.parse(f"def outer(): ...\nif {test}:\n def inner(): ..."))
    assert names == ({"outer"} if is_guard else {"outer", "inner"})


SET = 'os.environ["CUDA_VISIBLE_DEVICES"] = '


@pytest.mark.parametrize(
    ("source", "exported", "mask"),
    [
        (f'{SET}"2,3"\nimport torch', "0", "2,3"),
        (f'import torch\n{SET}"2,3"', None, "2,3"),
        (f'if __name__ == "__main__":\n    {SET}""', None, ""),
        ('os.environ.setdefault("CUDA_VISIBLE_DEVICES", "1")', None, "1"),
        ('os.environ.setdefault("CUDA_VISIBLE_DEVICES", "1")', "0", None),
        (f'if debug:\n    {SET}"0"', None, None),
        (f'{SET}"0"\n{SET}os.environ["LOCAL_RANK"]', None, None),
    ],
)
def test_a_mask_counts_only_if_it_is_always_set_to_one_value(source, exported, mask):
    env = {"CUDA_VISIBLE_DEVICES": exported} if exported else {}
    assert device_masks(ast.parse(source), env).get("CUDA_VISIBLE_DEVICES") == mask
