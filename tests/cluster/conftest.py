import ipaddress
import os
import re
import shutil
import subprocess

import pytest

# A network with only loopback in it: should a guard ever fail, the attempt is traced but reaches nothing.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o"]
ADDRESS = re.compile(r'(\w+)\(.*?htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"')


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
            [*ISOLATED, *TRACE, trace, *command], env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        assert list(home.iterdir()) == []
        calls = ADDRESS.findall(trace.read_text())
        assert {"bind", "connect"} <= {call for call, _, _ in calls}
        return {(call, host, port) for call, port, host in calls if port == "53" or not is_loopback(host)}

    return run


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
