import pytest

from torchcrew.cluster.hosts import expand_counts, expand_hostlist
from torchcrew.errors import UsageError

LISTS = {
    "": "",
    "n[1,2]": "n1 n2",
    "red,green": "red green",
    "a,b[001,003],c": "a b001 b003 c",
    "gpu-big-dy-[1-4]": "gpu-big-dy-1 gpu-big-dy-2 gpu-big-dy-3 gpu-big-dy-4",
    "r[1-2]n[01-02]": "r1n01 r1n02 r2n01 r2n02",
    "n[08-11]": "n08 n09 n10 n11",
    "n[9-10]": "n9 n10",
    "10.0.0.[1-2]": "10.0.0.1 10.0.0.2",
    "n2,n1,n2": "n2 n1 n2",
    "n[1-2]-ib": "n1-ib n2-ib",
}


@pytest.mark.parametrize("text", LISTS)
def test_lists_keep_their_padding_and_order(text):
    assert expand_hostlist(text) == LISTS[text].split()


@pytest.mark.parametrize(
    "text",
    ["n[1-2", "n1]", "n[]", "n[3-1]", "n[a]", "n[[1]]", "n[1,]", "(null)", "n[0-99999999999]"],
)
def test_anything_unparsed_is_refused_and_quoted(text):
    with pytest.raises(UsageError) as error:
        expand_hostlist(text)
    assert f'"{text}"' in str(error.value)


def test_counts_are_expanded():
    assert expand_counts("2(x2),1") == [2, 2, 1]
    assert expand_counts("4") == [4]


@pytest.mark.parametrize("text", ["", "2(x)", "2x2", "a", "2,,1"])
def test_bad_counts_are_refused(text):
    with pytest.raises(UsageError, match="cannot read the counts"):
        expand_counts(text)
