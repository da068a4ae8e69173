import pytest

from torchcrew.schedulers.start_failures import read_failure


@pytest.mark.parametrize(
    ("hosts", "named"),
    [
        (["node1.example.org", "node2.example.org"], "node2"),
        (["10.0.0.1", "10.0.0.2"], "10.0.0.2"),
        (["me@node1", "me@Node2"], "node2"),
    ],
)
def test_only_the_host_that_the_output_names_is_blamed(hosts, named):
    line = f"ssh: connect to host {named} port 22: Connection refused"
    blamed, lines, _ = read_failure(hosts, f"Welcome!\n{line}\n")
    assert (blamed, lines) == (hosts[1:], [line])
