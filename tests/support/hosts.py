"""Several hosts on this machine: network namespaces on a bridge of their own, with no route to anywhere else."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
from servers import wait_until


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Network:
    def __init__(self, folder, variables):
        self._folder, self.variables, self._hosts = folder, variables, []
        self._switch = f"capcritic-{os.getpid()}"
        ip("netns", "add", self._switch)
        ip("-n", self._switch, "link", "add", "bridge", "up", "type", "bridge")

    def host(self, hidden=()):
        """It sees an empty folder in place of each of `hidden`."""
        number = len(self._hosts) + 1
        name, port, address = f"{self._switch}-{number}", f"port{number}", f"10.77.0.{number}"
        ip("netns", "add", name)
        self._hosts.append(Host(name, address, hidden, self._folder / f"{name}.log", self.variables))
        ip("-n", self._switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", name)
        ip("-n", self._switch, "link", "set", port, "master", "bridge", "up")
        ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("eth0", "lo"):
            ip("-n", name, "link", "set", link, "up")
        return self._hosts[-1]

    def close(self):
        for host in self._hosts:
            host.kill()
            ip("netns", "delete", host.name)
        ip("netns", "delete", self._switch)


class Host:
    def __init__(self, name, address, hidden, log, variables):
        self.name, self.address, self._log, self._variables = name, address, log, variables
        # `ip netns exec` gives the command a mount namespace of its own too.
        hide = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden)
        self._prefix = ["ip", "netns", "exec", name, "sh", "-c", f'{hide}exec "$@"', "sh"]

    def start(self, command, ready="", **variables):
        with self._log.open("w") as log:
            process = subprocess.Popen(
                [*self._prefix, *map(str, command)], stdout=log, stderr=log, env=self._variables | variables
            )
        wait_until(lambda: ready in self.log or process.poll() is not None)
        assert ready in self.log, self.log
        return process

    def run(self, command):
        command = [*self._prefix, *map(str, command)]
        return subprocess.run(command, env=self._variables, capture_output=True, text=True, timeout=600)

    @property
    def log(self):
        return self._log.read_text()

    def processes(self, titled=""):
        """Only what this test started can be in the namespace."""
        found = []
        for pid in map(int, ip("netns", "pids", self.name).split()):
            with suppress(psutil.Error):
                found += [pid] if " ".join(psutil.Process(pid).cmdline()).startswith(titled) else []
        return found

    def kill(self):
        """As a power cut does, except that its temporary folders are cleared."""
        for pid in self.processes():
            with suppress(psutil.Error, ProcessLookupError):
                if "ray_janitor" not in " ".join(psutil.Process(pid).cmdline()):
                    os.kill(pid, signal.SIGKILL)
