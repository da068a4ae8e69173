"""The example manifest, before a real API server and Job controller. No kubelet runs its pods."""

import json
import shutil
import subprocess

import pytest

from tests.examples.running import EXAMPLES
from tests.support.commands import free_port, wait_for

pytestmark = [pytest.mark.long, pytest.mark.linux, pytest.mark.timeout(1200)]
PACKAGES = ("kubernetes-server", "kubernetes-client", "etcd")


@pytest.fixture
def kubectl(work):
    """A control plane on loopback, and a function that runs kubectl against it."""
    if not shutil.which("micromamba"):
        pytest.skip("micromamba fetches Kubernetes from conda-forge")
    programs = work.folder / "kubernetes/bin"
    create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", programs.parent]
    subprocess.run([*create, *PACKAGES], check=True, timeout=900)
    assert work.execute(["openssl", "genrsa", "-out", "accounts.key"]).returncode == 0
    work.write("tokens.csv", "secret,admin,1,system:masters\n")
    store, peers, port = (free_port() for _ in range(3))
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": "secret"}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    work.write("config", json.dumps(config))

    def start(name, flags):
        work.start(*flags.split(), program=[programs / name])

    def run(*words):
        own = ["--kubeconfig=config", "--cache-dir=cache", "--request-timeout=60s"]
        return work.execute([programs / "kubectl", *own, *words])

    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peers}"
    start(
        "etcd",
        f"--listen-client-urls={store_url} --advertise-client-urls={store_url} "
        f"--listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url} "
        f"--initial-cluster=default={peer_url}",
    )
    start(
        "kube-apiserver",
        f"--etcd-servers={store_url} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certificates "
        "--token-auth-file=tokens.csv --service-account-issuer=https://own.invalid "
        "--service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key "
        "--service-cluster-ip-range=10.0.0.0/24",
    )
    wait_for(lambda: run("get", "--raw=/readyz").returncode == 0, "the API server", 240)
    start(
        "kube-controller-manager",
        "--kubeconfig=config --secure-port=0 --leader-elect=false "
        "--controllers=job,serviceaccount --flex-volume-plugin-dir=plugins",
    )
    return run


def test_the_manifest_is_accepted_and_its_pods_have_the_names_that_they_dial(work, kubectl):
    manifest = EXAMPLES / "kubernetes.yaml"
    work.write("wrong.yaml", manifest.read_text().replace("subdomain:", "subDomain:"))
    assert "subDomain" in kubectl("apply", "--dry-run=server", "-f", "wrong.yaml").stderr
    done = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", manifest)
    assert done.returncode == 0, done.stderr
    service = json.loads(kubectl("get", "service/digits", "-ojson").stdout)

    def both_pods():
        selector = ",".join(map("=".join, service["spec"]["selector"].items()))
        pods = json.loads(kubectl("get", "pods", "-l", selector, "-ojson").stdout)["items"]
        return pods if len(pods) == 2 else None

    names = {}
    for pod in wait_for(both_pods, "the Job's pods", 240):
        index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
        names[index] = "{hostname}.{subdomain}".format(**pod["spec"])
        command = pod["spec"]["containers"][0]["command"]
        words = [word.replace("$(NODE_RANK)", index) for word in command[2:]]
        plan = work.run("launch", "--dry-run", *words, cwd=EXAMPLES.parent).stdout
        assert (
            f"2, whose launchers meet at digits-0.digits, port 29500; this is node {index}" in plan
        )
    assert names == {"0": "digits-0.digits", "1": "digits-1.digits"}
