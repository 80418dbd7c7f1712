"""Starts, checks and stops the services of a compose file as processes on loopback."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError
from capcritic.services.cluster.ray_deadlines import START_TIMEOUT_SECONDS, reserve_port
from capcritic.services.emulator.compose_file import ComposeService, read_services

_LOOPBACK = "127.0.0.1"
_ALL_INTERFACES = "0.0.0.0"
_DOCKER_HOST_NAME = "host.docker.internal"
_STOP_TIMEOUT_SECONDS = 90
_LOG_TAIL_CHARACTERS = 2000
_OPTIONAL_SERVICES = ("prometheus", "grafana")


class LocalStack:
    """The services of a compose file, as local processes.

    A volume becomes a folder, every host becomes loopback, and a port that is not published becomes any free port.
    Each replica of a service is an *instance*, named by the service and a number from 1, as in "scorer-2".
    """

    def __init__(self, compose_file: Path, folder: Path, variables: Mapping[str, str]) -> None:
        self._compose_folder = compose_file.absolute().parent
        self.folder = folder.absolute()
        self.services = read_services(compose_file, variables)
        self.ports = _assign_ports(self.services)
        """A map from each port in a container to the local port that stands for it."""
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        """The process of each instance that has been started."""

        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._base_environment = os.environ | {"PATH": search_path}

    def up(self) -> None:
        """Starts every service once those that it depends on are healthy, as `docker compose up --wait` does."""
        start_order = TopologicalSorter({name: service.depends_on for name, service in self.services.items()})
        start_order.prepare()
        while start_order.is_active():
            service_names = start_order.get_ready()
            instances = []
            for name in service_names:
                instances.extend(self._instances_to_start(name))

            for instance in instances:
                self.start(instance)
            for instance in instances:
                self.wait_until_healthy(instance)
            start_order.done(*service_names)

    def start(self, instance: str) -> None:
        """Starts one instance, with its output going to its log."""
        command, variables = self._prepare_command(instance, self._service(instance).command)
        self.log(instance).parent.mkdir(parents=True, exist_ok=True)
        with self.log(instance).open("ab") as log:
            self.processes[instance] = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def is_healthy(self, instance: str) -> bool:
        """Runs an instance's health check. An instance that has none is healthy once it has exited successfully."""
        health_check = self._service(instance).health_check
        if not health_check:
            return self.processes[instance].poll() == 0

        command, variables = self._prepare_command(instance, health_check)
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    def wait_until_healthy(self, instance: str) -> None:
        """Waits until an instance is healthy or has exited successfully. Raises `CapcriticError` if it fails."""
        process = self.processes[instance]
        give_up_at = time.monotonic() + START_TIMEOUT_SECONDS
        while process.poll() != 0 and not self.is_healthy(instance):
            has_failed = process.poll() not in (None, 0)
            if has_failed or time.monotonic() > give_up_at:
                log_tail = self.log(instance).read_text()[-_LOG_TAIL_CHARACTERS:]
                raise CapcriticError(f"{instance} did not start:\n{log_tail}")
            time.sleep(2)

    def log(self, instance: str) -> Path:
        """Returns the path of an instance's log."""
        return self.folder / "logs" / f"{instance}.log"

    def url(self, port: int) -> str:
        """Returns the local URL that stands for a port in a container."""
        return f"http://{_LOOPBACK}:{self.ports[port]}"

    def close(self) -> None:
        """Stops the instances, in the reverse of the order in which they started."""
        for process in reversed(self.processes.values()):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_SECONDS)
            process.kill()

    def _service(self, instance: str) -> ComposeService:
        service_name = instance.rpartition("-")[0]
        return self.services[service_name]

    def _instances_to_start(self, service_name: str) -> list[str]:
        """Returns the names of a service's instances, or none if it is optional and cannot run here."""
        service = self.services[service_name]
        if service.command and shutil.which(service.command[0], path=self._base_environment["PATH"]):
            return [f"{service_name}-{number}" for number in range(1, service.replicas + 1)]

        if service_name not in _OPTIONAL_SERVICES:
            raise CapcriticError(f"The service {service_name} needs {service.command[0]}, which is not installed.")
        reason = "is not installed" if service.command else "runs only in Docker"
        say(f"Going on without {service_name}, which {reason}.")
        return []

    def _prepare_command(self, instance: str, command: list[str]) -> tuple[list[str], dict[str, str]]:
        """Sets up an instance's files, and returns the local form of a command in it and of its environment."""
        local_paths, config_copies = self._map_mounts(instance)
        for original, copy in config_copies:
            copy.write_text(self._localize(original.read_text(), local_paths))

        variables = {}
        for name, value in self._service(instance).environment.items():
            variables[name] = self._localize(value, local_paths)
        variables.pop("XDG_CACHE_HOME", None)  # The user's cache has the models and features already.

        local_command = []
        previous_argument = ""
        for argument in command:
            if previous_argument == "--host":
                local_command.append(_LOOPBACK)
            elif previous_argument.endswith("port"):
                local_command.append(str(self.ports[int(argument)]))
            else:
                local_command.append(self._localize(argument, local_paths))
            previous_argument = argument
        return local_command, self._base_environment | variables

    def _map_mounts(self, instance: str) -> tuple[dict[str, Path], list[tuple[Path, Path]]]:
        """Returns the local path for each path in a container, and creates the folders of its volumes.

        A mounted YAML file holds addresses and paths, so the instance needs a localized copy of it. The second result
        lists each such file with the path of its copy.
        """
        instance_folder = self.folder / "instances" / instance
        instance_folder.mkdir(parents=True, exist_ok=True)
        local_paths = {"/tmp/heartbeat": instance_folder / "heartbeat"}
        config_copies = []

        for target, source in self._service(instance).mounts.items():
            is_named_volume = not source.startswith((".", "/", "~"))
            if is_named_volume:
                local_paths[target] = self.folder / source
                local_paths[target].mkdir(mode=0o700, exist_ok=True)
                continue

            host_path = self._compose_folder / Path(source).expanduser()
            if host_path.suffix == ".yml":
                local_paths[target] = instance_folder / host_path.name
                config_copies.append((host_path, local_paths[target]))
            else:
                local_paths[target] = host_path
        return local_paths, config_copies

    def _localize(self, text: str, local_paths: dict[str, Path]) -> str:
        """Replaces the containers' addresses and paths in a text with local ones."""

        def local_address(match: re.Match[str]) -> str:
            port = self.ports.get(int(match["port"]), match["port"])
            return f"{_LOOPBACK}:{port}"

        any_host = "|".join(re.escape(host) for host in (*self.services, _ALL_INTERFACES, _LOOPBACK))
        text = re.sub(rf"\b(?:{any_host}):(?P<port>\d+)", local_address, text)

        any_container_path = "|".join(re.escape(path) for path in local_paths)
        text = re.sub(rf"(?<![\w/])(?:{any_container_path})(?![\w.-])", lambda match: str(local_paths[match[0]]), text)
        return text.replace(_ALL_INTERFACES, _LOOPBACK).replace(_DOCKER_HOST_NAME, _LOOPBACK)


def _assign_ports(services: Mapping[str, ComposeService]) -> dict[int, int]:
    """Returns the local port for each port in a container: the one that it is published on, or else a free one."""
    published_ports: dict[int, int | None] = {}
    for service in services.values():
        published_ports.update(service.ports)

    return {port: published or reserve_port(_LOOPBACK) for port, published in published_ports.items()}
