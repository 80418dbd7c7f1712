"""Every address that a training run over Ray binds, connects or sends to, from a trace of its system calls."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest
from runs import CAPCRITIC, outcome, train_arguments

# A network with only loopback in it: should a guard ever fail, the attempt is traced but reaches nothing.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o"]
ADDRESS = re.compile(r'(\w+)\(.*?htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"')

RAY_IMPORTED_FIRST = """
import os, ray
from capcritic.services.local_ray import local_ray

before = dict(os.environ)
with local_ray(cpus=1, shared_bytes=0):
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    assert ray.get(ray.remote(is_token_auth_enabled).remote())
assert {name: os.environ.get(name) for name in before} == before and "RAY_AUTH_TOKEN" not in os.environ
"""

JOINING = """
import subprocess, sys
from capcritic.services.local_ray import local_ray

with local_ray(cpus=1, shared_bytes=0):
    import os, ray

    program = (
        "import sys; from capcritic.services.cluster_ray import cluster_ray\\n"
        "with cluster_ray(sys.argv[1], cpus=1): import ray; assert ray.get(ray.remote(lambda: 1).remote())"
    )
    unguarded = {name: value for name, value in os.environ.items() if "AUTH" in name or not name.startswith("RAY_")}
    subprocess.run([sys.executable, "-c", program, ray.get_runtime_context().gcs_address], env=unguarded, check=True)
"""


@pytest.fixture
def traced(tmp_path):
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs strace, ip and permission to make a network namespace")

    def run(command):
        """Gives the calls that leave loopback. strace returns only when every process that it follows has ended."""
        home, trace = tmp_path / "home", tmp_path / "trace"
        home.mkdir()
        environment = os.environ | {"HOME": str(home), "RAY_ADDRESS": "127.0.0.1:9"}
        done = subprocess.run(
            [*ISOLATED, *TRACE, trace, *command], env=environment, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stderr
        assert list(home.iterdir()) == []
        calls = ADDRESS.findall(trace.read_text())
        assert {"bind", "connect"} <= {call for call, _, _ in calls}
        return {(call, host, port) for call, port, host in calls if port == "53" or not is_loopback(host)}

    return run


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_training_over_ray_stays_on_loopback_and_equals_inline(traced, scenes, finished_run, tmp_path):
    assert traced(CAPCRITIC + train_arguments(scenes, tmp_path / "run", "--reward-actors=2", rewards="ray")) == set()
    assert outcome(tmp_path / "run") == outcome(finished_run)


def test_the_guards_hold_when_ray_was_imported_first(traced):
    assert traced([sys.executable, "-c", RAY_IMPORTED_FIRST]) == set()


def test_joining_a_cluster_contacts_only_that_cluster(traced):
    assert traced([sys.executable, "-c", JOINING]) == set()


def test_the_trace_sees_a_listener_on_every_interface(traced):
    program = "import socket; s = socket.create_server(('', 8123)); socket.create_connection(('127.0.0.1', 8123))"
    assert traced([sys.executable, "-c", program]) == {("bind", "0.0.0.0", "8123")}
