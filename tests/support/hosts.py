"""Simulates several hosts on this machine, as network namespaces on a private bridge with no route to the outside."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from servers import wait_until

_COMMAND_TIMEOUT_SECONDS = 600


class Host:
    """A simulated host, which runs commands in its own network namespace."""

    def __init__(
        self, name: str, address: str, hidden_folders: Sequence[Path | str], log_path: Path, variables: dict[str, str]
    ) -> None:
        self.name = name
        self.address = address
        self._log_path = log_path
        self._variables = variables
        # `ip netns exec` also gives the command its own mount namespace, so these mounts affect no other process.
        mount_commands = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden_folders)
        self._command_prefix = ["ip", "netns", "exec", name, "sh", "-c", f'{mount_commands}exec "$@"', "sh"]

    def start(self, command: Sequence[object], ready: str = "", **variables: str) -> subprocess.Popen[bytes]:
        """Starts a command in the background, and waits until its output contains the text `ready`."""
        with self._log_path.open("w") as log:
            process = subprocess.Popen(
                self._command_on_host(command), stdout=log, stderr=log, env=self._variables | variables
            )
        wait_until(lambda: ready in self.log or process.poll() is not None)
        assert ready in self.log, self.log
        return process

    def run(self, command: Sequence[object]) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end, and captures its output."""
        return subprocess.run(
            self._command_on_host(command),
            env=self._variables,
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )

    @property
    def log(self) -> str:
        """The output so far of the command that was last started in the background."""
        return self._log_path.read_text()

    def processes(self, command_prefix: str = "") -> list[int]:
        """Returns the ids of the host's processes whose command lines start with the prefix.

        The namespace is private, so it holds only processes that the test started.
        """
        process_ids = []
        for process_id in map(int, _run_ip("netns", "pids", self.name).split()):
            with suppress(psutil.Error):
                if _command_line(process_id).startswith(command_prefix):
                    process_ids.append(process_id)
        return process_ids

    def kill(self) -> None:
        """Kills the host's processes as a power cut would, but spares the one that deletes Ray's temporary folder."""
        for process_id in self.processes():
            with suppress(psutil.Error, ProcessLookupError):
                if "ray_janitor" not in _command_line(process_id):
                    os.kill(process_id, signal.SIGKILL)

    def _command_on_host(self, command: Sequence[object]) -> list[str]:
        return self._command_prefix + [str(argument) for argument in command]


class Network:
    """A private network of simulated hosts, whose commands get the given environment variables."""

    def __init__(self, log_folder: Path, variables: dict[str, str]) -> None:
        self.variables = variables
        self._log_folder = log_folder
        self._hosts: list[Host] = []
        self._namespace = f"capcritic-{os.getpid()}"
        _run_ip("netns", "add", self._namespace)
        _run_ip("-n", self._namespace, "link", "add", "bridge", "up", "type", "bridge")

    def add_host(self, hidden_folders: Sequence[Path | str] = ()) -> Host:
        """Connects a new host, which sees an empty folder in place of each of `hidden_folders`."""
        number = len(self._hosts) + 1
        name = f"{self._namespace}-{number}"
        address = f"10.77.0.{number}"
        _run_ip("netns", "add", name)
        host = Host(name, address, hidden_folders, log_path=self._log_folder / f"{name}.log", variables=self.variables)
        self._hosts.append(host)

        # A veth pair is the cable between a port of the bridge and the host's eth0.
        port = f"port{number}"
        _run_ip("-n", self._namespace, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", name)
        _run_ip("-n", self._namespace, "link", "set", port, "master", "bridge", "up")
        _run_ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
        _run_ip("-n", name, "link", "set", "eth0", "up")
        _run_ip("-n", name, "link", "set", "lo", "up")
        return host

    def close(self) -> None:
        """Kills every host, and deletes the namespaces."""
        for host in self._hosts:
            host.kill()
            _run_ip("netns", "delete", host.name)
        _run_ip("netns", "delete", self._namespace)


def _run_ip(*arguments: str) -> str:
    """Runs the `ip` command, and returns its output."""
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def _command_line(process_id: int) -> str:
    return " ".join(psutil.Process(process_id).cmdline())
