import os
import socket

import pytest

from torchcrew.cluster.hosts import Host, is_this_host, parse_hosts, read_hostfile, same_host
from torchcrew.errors import UsageError


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "hosts.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hostfile(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "node1 slots=2\nnode2 slots=3\n",
        "node1:2\nnode2:3",
        "node1\nnode1\nnode2\nnode2\nnode2\n",
        "node1\nnode2:2\nnode1\nnode2\n",
        "# our hosts\n\nnode1 slots=2 # old\n \n  node2:3#new\n#node3\n",
        "\ufeffnode1:2\r\nnode2:3\r\n",
        "node1:2\rnode2:3\r",
        "node1:2\r\nnode2:3\r\n".encode("utf-16"),
        "# salle d'été\nnode1:2\nnode2:3\n".encode("cp1252"),
        "node1\tslots=2\t\n\tnode2\xa0slots = 3\n",
        "node1 SLOTS=2\nnode2 : 2\nNODE2\n",
        "node1 cpu=2\nnode2 count=3 slots_max=8\n",
        "node1\nnode1.Cluster.example.\nnode2:3\n",
        "node1 slots=2 max_slots=8\nnode2 max-slots=3\n",
        "node[1-2] slots=2\nnode2\n",
    ],
)
def test_host_files_as_people_write_them_give_the_same_hosts(read, content):
    assert read(content) == [Host("node1", 2), Host("node2", 3)]


def test_a_host_listed_once_leaves_its_slots_open(read):
    assert read("b\na\na\n") == [Host("b"), Host("a", 2)]


def test_domains_addresses_and_users_are_kept(read):
    hosts = read("a.x.org\na.y.org\n10.0.0.1:2\n10.0.0.2\nfd00::1\n[fd00::2]:4\nMe@B\n")
    assert hosts == [
        *(Host("a.x.org"), Host("a.y.org"), Host("10.0.0.1", 2), Host("10.0.0.2")),
        *(Host("fd00::1"), Host("fd00::2", 4), Host("Me@B")),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("node2 slots=two", "whole number"),
        ("node2:0", "above 0"),
        ("node2:", "whole number"),
        ("node2:4 slots=2", "two slot counts"),
        ("node2 node3", '"node3" is not understood'),
        ("node2 4", '"node1 slots=4"'),
        ("node2 gpus=4", "not understood"),
        ("node2,node3 slots=4", "its own line"),
        ("node2,4", "not a host name"),
        ("-oProxyCommand", "dash"),
        ("node2;node3", "not a host name"),
        ("slots=4", "not a host name"),
        (",", "not a host name"),
        ("node[3-1]", "backwards"),
    ],
)
def test_an_ambiguous_line_is_refused_with_its_number(read, line, cause):
    with pytest.raises(UsageError) as refusal:
        read(f"node1\r\n\r\n{line}\r\n")
    assert f'hosts.txt, line 3: "{line}"' in str(refusal.value)
    assert cause in str(refusal.value)


@pytest.mark.parametrize("content", ["a.x.org\na.y.org\na\n", "a\na.x.org\na.y.org\n"])
def test_a_short_name_that_fits_two_domains_is_refused(read, content):
    with pytest.raises(UsageError, match=r"line 3.*in full"):
        read(content)


def test_empty_and_missing_files_are_named(read, tmp_path):
    with pytest.raises(UsageError, match=r"hosts\.txt names no host"):
        read("# none\n")
    with pytest.raises(UsageError, match="absent: No such file"):
        read_hostfile(tmp_path / "absent")


def test_the_hosts_option_takes_counts_and_brackets():
    assert parse_hosts("a, B:2,n[08-09,11]:4,a,") == [
        *(Host("a", 2), Host("B", 2)),
        *(Host("n08", 4), Host("n09", 4), Host("n11", 4)),
    ]


@pytest.mark.parametrize("text", ["", ",", "a,-b", "a:x", "a b", "n[1-"])
def test_a_bad_hosts_option_is_refused(text):
    with pytest.raises(UsageError, match="--hosts"):
        parse_hosts(text)


def test_names_are_compared_as_machines():
    assert same_host("Node1", "me@node1.cluster.org.")
    assert not same_host("node1", "node10")
    assert not same_host("a.x.org", "a.y.org")
    assert not same_host("10.0.0.1", "10.0.0.2")


def test_users_and_brackets_go_together(read):
    hosts = read("a user=me\nme@[fd00::1]:2\nfd00:0::1\n[fd00::2] slots=2 username=you\n")
    assert hosts == [Host("me@a"), Host("me@fd00::1", 3), Host("you@fd00::2", 2)]


def test_a_field_that_is_not_used_is_named_once(read, capsys):
    assert read("a slots=4 binding=rr\nb binding=user:0,1\n") == [Host("a", 4), Host("b")]
    assert capsys.readouterr().err.count("binding= after a host's name is not used") == 1


@pytest.mark.parametrize(("field", "remedy"), [("port=2222", "ssh -p"), ("ifhn=b-ib", "--iface")])
def test_a_field_that_would_change_the_route_is_refused(read, field, remedy):
    with pytest.raises(UsageError, match=f"line 2: .*remove it, and .*{remedy}"):
        read(f"a\nb {field}\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_an_encoding_that_cannot_be_read_is_named(read, encoding):
    with pytest.raises(UsageError, match=r"hosts\.txt is not text in the encoding UTF-8"):
        read("n\xe9ud1\n".encode(encoding))


def test_our_name_in_another_domain_is_another_host(monkeypatch):
    def look_up(name, *_, **__):
        if name != "vm.our-site.test":
            raise socket.gaierror
        return [(socket.AF_INET, 0, 0, "", ("127.0.1.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("", "vm", "", "", "")))
    here = ["VM", "vm.our-site.test", "localhost", "::1", "[::1]"]
    elsewhere = ["vm.other-site.test", "localhost.other-site.test", "me@vm", "vm2"]
    assert [name for name in here + elsewhere if is_this_host(name, {})] == here
