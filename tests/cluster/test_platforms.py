"""Job scripts written for torchrun, and containers, under real Slurm, MPI and ssh."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torchcrew
from tests.cluster.login import PROBE, facts
from tests.examples.running import EXAMPLES
from tests.support import manual
from tests.support.commands import TORCHCREW, wait_for

USUAL = """
    #!/bin/bash
    #SBATCH --nodes=2
    #SBATCH --ntasks-per-node=1
    head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
    {line} {probe}
"""
C10D = "--nnodes 2 --rdzv_id $SLURM_JOB_ID --rdzv_backend c10d --rdzv_endpoint $head:29500"
# A container's files, and a variable of its image. The host's Python is missing there if asked.
BOX = """
    #!/bin/bash
    [ "$INSIDE" ] || INSIDE=1 exec unshare --mount "$0" "$@"
    cd {folder}
    mount -t tmpfs image image
    echo "the image on $(uname -n)" > image/name
    mount --bind /dev/null "$(command -v srun)"
    export IMAGE_VARIABLE=set PATH={folder}/image:$PATH
    exec "$@"
"""
IN_THE_IMAGE = ["sh", "-c", 'echo "$RANK $WORLD_SIZE $IMAGE_VARIABLE $(cat "${PATH%%:*}/name")"']
BOTH = ["0 2 set the image on node1", "1 2 set the image on node2"]


@pytest.fixture
def box(login):
    (login.folder / "image").mkdir()
    script = login.write("box", BOX.format(folder=login.folder))
    script.chmod(0o755)
    return script


def run_job(login, *words, **options):
    """The job's log. sbatch --wait would look only every few seconds."""
    job = login.execute(["sbatch", "--parsable", "-ojob.log", *words], **options).stdout.strip()
    wait_for(lambda: job not in login.cluster.jobs(), "the job to end", 300)
    shown = login.execute(["scontrol", "show", "job", job]).stdout
    assert "JobState=COMPLETED" in shown, login.read("job.log")
    return login.read("job.log")


@pytest.mark.parametrize(
    "line",
    [
        f"srun torchcrew launch {C10D}",
        f"torchcrew launch {C10D}",
        "srun torchcrew launch",
        "srun torchcrew launch --nnodes 2 --master_addr $head --master_port 29500",
        "mpiexec.mpich -n 2 -ppn 1 torchcrew launch",
    ],
)
def test_the_usual_job_script_runs_with_srun_or_without(login, line):
    probe = shlex.join(["sh", "-c", 'exec "$@" > "facts.$RANK"', "-", *PROBE])
    script = login.write("usual.sh", USUAL.format(line=f"{line} --nproc_per_node 2", probe=probe))
    run_job(login, script)
    found = facts("".join(path.read_text() for path in login.folder.glob("facts.*")))
    assert [(each["host"], each["env"]["WORLD_SIZE"]) for each in found] == [
        (host, "4") for host in ("node1", "node1", "node2", "node2")
    ]
    login.assert_nothing_is_left()


def test_launchers_that_srun_starts_share_a_process_group(login):
    done = login.run("launch", "all_reduce.py", inside=["srun", "-N2"])
    assert (done.stdout, done.stderr) == ("2 ranks on node1 node2\n", "")


def test_launchers_join_from_inside_containers_that_have_no_srun(login, box):
    first_process = ["unshare", "--pid", "--fork", "--mount-proc"]
    done = login.run("launch", *IN_THE_IMAGE, inside=["srun", "-N2", box, *first_process])
    assert sorted(done.stdout.splitlines()) == BOTH


@pytest.mark.parametrize(
    ("inside", "flags"),
    [("salloc -Q -N2", ""), ("", "--hosts node1,node2"), ("salloc -Q -N2", "--direct")],
)
def test_a_prefix_puts_each_hosts_ranks_in_a_container(login, box, inside, flags):
    relative = f"./{box.relative_to(login.folder)}"  # As an image's path often is.
    words = ["launch", *flags.split(), "--agent-prefix", relative, *IN_THE_IMAGE]
    assert sorted(login.run(*words, inside=inside.split()).stdout.splitlines()) == BOTH


def test_an_image_that_lacks_our_python_uses_its_own(login):
    own = login.write("image/python3", f'#!/bin/sh\nexec {login.folder}/venv/bin/python "$@"\n')
    own.chmod(0o755)
    (login.folder / "venv").mkdir()
    move = f"mount --bind {sys.prefix} {login.folder}/venv; mount -t tmpfs none {sys.prefix}"
    script = f'{move}; PATH={own.parent}:$PATH exec "$@"'
    prefix = shlex.join(["unshare", "--mount", "sh", "-c", script, "-"])
    login.write("which.py", "import sys; print(sys.prefix)")
    done = login.run("launch", "--no-fork", "--hosts=node1", "--agent-prefix", prefix, "which.py")
    assert done.stdout == f"{login.folder}/venv\n"


def test_the_command_may_be_a_file_of_the_image_alone(login):
    (login.folder / "app").mkdir()
    fill = "echo 'print(6 * 7)' > app/train.py; cp /bin/echo app/program"
    script = f'cd {login.folder}; mount -t tmpfs image app; {fill}; exec "$@"'
    words = ["launch", "--agent-prefix", shlex.join(["unshare", "-m", "sh", "-c", script, "-"])]
    assert login.run(*words, "--no-fork", "app/train.py").stdout == "42\n"
    assert login.run(*words, "app/program", "hello").stdout == "hello\n"
    assert "app/absent.py does not exist" in login.run(*words, "app/absent.py", status=2).stderr


def test_an_option_reaches_the_starter(login):
    prolog = login.write("prolog", "#!/bin/sh\necho export FROM_PROLOG=$SLURMD_NODENAME\n")
    prolog.chmod(0o755)
    words = ["launch", "--starter-option", f"--task-prolog={prolog}", "printenv", "FROM_PROLOG"]
    done = login.run(*words, inside=["salloc", "-Q", "-N2"])
    assert sorted(done.stdout.split()) == ["node1", "node2"]
    words = ["launch", "--hosts=node1", "--starter-option", "-p 9", "true"]
    assert "port 9: Connection refused" in login.run(*words, status=1).stderr


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_example_and_the_manual_under_apptainer(login):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba fetches Apptainer from conda-forge")
    tools, image = login.folder / "apptainer", login.folder / "image"
    create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", tools, "apptainer"]
    subprocess.run(create, check=True, timeout=900)
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    login.write("image/etc/passwd", "root:x:0:0::/tmp:/bin/sh\n")
    login.write("image/etc/group", "root:x:0:\n")
    login.write("image/name", "image\n")
    (login.folder / "examples").symlink_to(EXAMPLES)
    shared = ["/usr", sys.prefix, sys.base_prefix, Path(torchcrew.__file__).parent, EXAMPLES]
    env = {
        "PATH": f"{login.environment()['PATH']}:{tools}/bin",
        "APPTAINER_BIND": ",".join(map(str, [*shared, login.folder])),
        "APPTAINER_CONFIGDIR": login.folder / "config",
        "APPTAINER_NO_HOME": 1,
        "APPTAINER_NO_PRIVS": 1,
        "APPTAINERENV_PREPEND_PATH": Path(TORCHCREW[0]).parent,
        "OMP_NUM_THREADS": 1,
    }
    words = ["launch", "--agent-prefix", f"apptainer exec {image}", "cat", "/name"]
    assert login.run(*words, inside=["salloc", "-Q", "-N2"], env=env).stdout == "image\n" * 2
    log = run_job(login, "examples/slurm_container.sh", image, "--epochs=1", env=env)
    assert "Report: runs/digits/report.html" in log
    assert all(host in login.read("runs/digits/run.json") for host in ("node1", "node2"))

    (login.folder / "train.sif").symlink_to(image)
    manual.write_scripts(login)
    for block in manual.with_setting("under Apptainer"):
        manual.run(login, block, ["salloc", "-Q", "-N2"], env=env)
        assert sorted(manual.hosts_that_ran(login)) == ["node1", "node2"], block.name
        for path in login.folder.glob("ran-on-*"):
            path.unlink()
