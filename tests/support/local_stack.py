"""The services of docker-compose.yml as processes on loopback. Usage: local_stack.py COMPOSE_FILE FOLDER"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from graphlib import TopologicalSorter
from pathlib import Path

from compose_file import ComposeService, read_services

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError

_LOOPBACK = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS = 600, 90
_OPTIONAL = ("prometheus", "grafana")


class LocalStack:
    """Volumes are folders, every host is loopback, and a port that is not published becomes any free one."""

    def __init__(self, compose_file: Path, folder: Path, variables: Mapping[str, str]) -> None:
        self._root, self.folder = compose_file.absolute().parent, folder.absolute()
        self.services = read_services(compose_file, variables)
        self.ports = {port: to or _free_port() for each in self.services.values() for port, to in each.ports.items()}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        """By instance: a service's name, a hyphen, and a number from 1."""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._inherited = os.environ | {"PATH": path}

    def up(self) -> None:
        order = TopologicalSorter({name: each.waits_for for name, each in self.services.items()})
        order.prepare()
        while order.is_active():
            names = order.get_ready()
            instances = [instance for name in names for instance in self._instances(name)]
            for instance in instances:
                self.start(instance)
            for instance in instances:
                self.wait_until_healthy(instance)
            order.done(*names)

    def start(self, instance: str) -> None:
        command, variables = self._translated(instance, self._service(instance).command)
        self.log(instance).parent.mkdir(parents=True, exist_ok=True)
        with self.log(instance).open("ab") as log:
            self.processes[instance] = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def is_healthy(self, instance: str) -> bool:
        if not (check := self._service(instance).health_check):
            return self.processes[instance].poll() == 0
        command, variables = self._translated(instance, check)
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    def wait_until_healthy(self, instance: str) -> None:
        end = time.monotonic() + _START_SECONDS
        while self.processes[instance].poll() != 0 and not self.is_healthy(instance):
            if self.processes[instance].poll() or time.monotonic() > end:
                raise CapcriticError(f"{instance} did not start:\n{self.log(instance).read_text()[-2000:]}")
            time.sleep(2)

    def log(self, instance: str) -> Path:
        return self.folder / "logs" / f"{instance}.log"

    def url(self, port: int) -> str:
        return f"http://{_LOOPBACK}:{self.ports[port]}"

    def close(self) -> None:
        for process in reversed(self.processes.values()):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()

    def _service(self, instance: str) -> ComposeService:
        return self.services[instance.rpartition("-")[0]]

    def _instances(self, name: str) -> list[str]:
        service = self.services[name]
        if service.command and shutil.which(service.command[0], path=self._inherited["PATH"]):
            return [f"{name}-{number + 1}" for number in range(service.replicas)]
        if name not in _OPTIONAL:
            raise CapcriticError(f"The service {name} needs {service.command[0]}, which is not installed.")
        say(f"Going on without {name}, which {'is not installed' if service.command else 'needs its image'}.")
        return []

    def _translated(self, instance: str, command: list[str]) -> tuple[list[str], dict[str, str]]:
        service, own = self._service(instance), self.folder / "instances" / instance
        own.mkdir(parents=True, exist_ok=True)
        paths, settings = {"/tmp/heartbeat": own / "heartbeat"}, []
        for target, source in service.mounts.items():
            if not source.startswith((".", "/", "~")):
                paths[target] = self.folder / source
                paths[target].mkdir(mode=0o700, exist_ok=True)
            elif (on_host := self._root / Path(source).expanduser()).suffix == ".yml":
                paths[target] = own / on_host.name
                settings.append((on_host, paths[target]))
            else:
                paths[target] = on_host
        hosts, targets = ("|".join(map(re.escape, each)) for each in ((*self.services, "0.0.0.0", _LOOPBACK), paths))

        def local(text: str, flag: str = "") -> str:
            if flag == "--host":
                return _LOOPBACK
            if flag.endswith("port"):
                return str(self.ports[int(text)])
            text = re.sub(rf"\b(?:{hosts}):(\d+)", lambda at: f"{_LOOPBACK}:{self.ports.get(int(at[1]), at[1])}", text)
            text = re.sub(rf"(?<![\w/])(?:{targets})(?![\w.-])", lambda at: str(paths[at[0]]), text)
            return text.replace("0.0.0.0", _LOOPBACK)

        for original, copy in settings:
            copy.write_text(local(original.read_text()))
        variables = {name: local(value) for name, value in service.environment.items()}
        variables.pop("XDG_CACHE_HOME", None)  # The user's own models and features are at hand.
        return [*map(local, command, ["", *command])], self._inherited | variables


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    compose_file, folder = map(Path, sys.argv[1:])
    with closing(LocalStack(compose_file, folder, os.environ)) as stack, suppress(KeyboardInterrupt):
        say(f"Starting. Each service's log is in {folder / 'logs'}.")
        stack.up()
        say(f"The Ray dashboard is at {stack.url(8265)}; `capcritic token {folder / 'secrets'}` prints its token.")
        say(f"The endpoint is at {stack.url(8000)}, and with `--of api` that prints its key. Ctrl-C stops everything.")
        with stack.log("learner-1").open() as log:
            while True:
                sys.stderr.write(log.read())
                time.sleep(0.5)


if __name__ == "__main__":
    try:
        main()
    except CapcriticError as error:
        sys.exit(f"Error: {error}")
