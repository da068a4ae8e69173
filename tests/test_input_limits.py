"""Input past a limit is refused at once, and large input below it is read, in little memory."""

import sys

import pytest

pytestmark = pytest.mark.linux

# Processor time, unlike the clock's, does not depend on the machine's load.
CAPPED = """
import resource
from pathlib import Path
from torchcrew.cli.main import main
from torchcrew.cluster.hosts import *
from torchcrew.cluster.layout import *
from torchcrew.errors import UsageError
from torchcrew.metrics.formats import read_lines, read_run_info
from torchcrew.metrics.provenance import clean_config
from torchcrew.redaction import redact, redact_command

resource.setrlimit(resource.RLIMIT_DATA, (700 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

def hostfile(lines):
    Path("hosts").write_text("\\n".join(lines))
    return read_hostfile("hosts")

def endless(name):
    Path(name).symlink_to("/dev/zero")
    return Path(name)

def nested(levels, width):
    value = 1
    for _ in range(levels):
        value = [value] * width
    return dict(a=value)

try:
    print({})
except UsageError as error:
    print(error)
"""


def capped(work, expression):
    done = work.execute([sys.executable, "-c", CAPPED.format(expression)])
    assert done.returncode == 0, done.stderr[-1000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("-n 99999999", "2,000,000"),
        ("-n " + "9" * 5000, "2,000,000"),
        ("--nproc-per-node 99999999999", "10,000"),
        ("--nnodes 1:999999", "200,000"),
        ("--hosts a:999999999", "10,000 slots"),
        ("--hosts a[1-600000],b[1-600000]", "200,000 hosts"),
        (f"--hosts a[{','.join(['1-999999'] * 20)}]", "200,000 hosts"),
        (f"--hosts {'a' * 100_000}[1-99999]", "255 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_an_option_past_its_limit_is_refused(work, options, limit):
    said = capped(work, f"main({['launch', '--dry-run', *options.split(), 'true']})")
    assert f"over the limit of {limit}" in said and len(said) < 1000


@pytest.mark.parametrize(
    ("expression", "limit"),
    [
        ("read_hostfile('/dev/zero')", "64 MB"),
        ("hostfile(['a'] * 3_000_000)", "2,000,000 lines"),
        ("hostfile(['a'] * 20_000)", "10,000 slots"),
        ("expand_hostlist('a[1-150000],b[1-150000]')", "200,000 hosts"),
        ("expand_counts('1(x999999),' * 1000 + '1')", "200,000 hosts"),
        ("rank_counts(Layout(total=99_999), [HostResources('a')])", "10,000 ranks"),
        ("read_run_info(endless('run.json').parent)", "256 MB"),
        ("list(read_lines(endless('metrics.jsonl')))", "256 MB"),
        ("clean_config(nested(1000, 1))", "100 levels"),
        ("clean_config(nested(30, 10))", "100 levels and 1,000,000 values"),
    ],
)
def test_a_file_or_value_past_its_limit_is_refused(work, expression, limit):
    assert f"the limit of {limit}" in capped(work, expression)


REPEATED = [
    *("k0=1,", "token_a=", "pad_token=", "key=a,", 'token="', "token=[", "token={", "a://b:"),
    *("eyJ-", "-", " ", "a.", "--token ", "-----BEGIN PRIVATE KEY-----", "token=a,bcd", "sk-"),
    *("hf={", "hf=a", "u=a:", "Cookie: "),
]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("{h.slots for h in hostfile(f'n{i // 128}.site' for i in range(1_280_000))}", {128}),
        ("len(hostfile(f'gpu.site{i}' for i in range(30_000)))", 30_000),
        ("len(parse_hosts(','.join(f'n{i}' for i in range(50_000))))", 50_000),
        ("hostfile(['a' + ' ' * 1_000_000 + 'slots=2'])[0].slots", 2),
        ("len(clean_config({f'k{i}': f'v{i}' for i in range(50_000)}))", 50_000),
        ("clean_config({'a': (v := ','.join(f'k{i}=1' for i in range(99_999)))})['a'] == v", True),
        (f"all(redact(each * (200_000 // len(each))) for each in {REPEATED})", True),
    ],
    ids=range(7),
)
def test_large_input_below_the_limits_is_read(work, expression, result):
    assert capped(work, expression) == f"{result}\n"
