"""Runs docker-compose.yml on a real Docker engine, under a project name and on ports of its own."""

import json
import os
import subprocess
import uuid

import httpx
from runs import ROOT
from servers import free_port, wait_until

MANUAL = (ROOT / "docs" / "cluster.md").read_text()
PATIENCE_SECONDS = 1500
_MAX_RESTARTS = 3
_PORT_VARIABLES = {8265: "DASHBOARD_PORT", 8000: "ENDPOINT_PORT", 9090: "PROMETHEUS_PORT", 3000: "GRAFANA_PORT"}
# The compose file's other variables are left out, so that the developer's own settings do not reach the test.
_INHERITED_PREFIXES = ("PATH", "HOME", "DOCKER_", "XDG_RUNTIME_DIR", "SSH_AUTH_SOCK")


class DockerStack:
    """A Compose project. Its commands run in `folder`, whose file `.env` holds the compose file's variables."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = {port: free_port() for port in _PORT_VARIABLES}
        self.environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED_PREFIXES)}
        self.environment["COMPOSE_FILE"] = str(ROOT / "docker-compose.yml")
        self.environment["COMPOSE_PROJECT_NAME"] = f"capcritic-test-{uuid.uuid4().hex[:8]}"
        self.environment["COMPOSE_ENV_FILES"] = str(folder / ".env")
        self.configure()

    def configure(self, **variables):
        """Replaces the variables that the next `up` gets."""
        variables["HF_HUB_OFFLINE"] = 1
        for port, name in _PORT_VARIABLES.items():
            variables[name] = self.ports[port]
        lines = [f"{name}={json.dumps(str(value))}\n" for name, value in variables.items()]
        (self.folder / ".env").write_text("".join(lines))

    def leave_out(self, service):
        override = self.folder / f"without-{service}.yml"
        override.write_text(f"services: {{{service}: {{profiles: [left-out]}}}}")
        self.environment["COMPOSE_FILE"] += f"{os.pathsep}{override}"

    def shell(self, script, check=True, stdin=subprocess.DEVNULL):
        """Runs shell commands, and returns what they print. Without `check`, a failure gives None."""
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.environment,
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_SECONDS,
        )
        assert done.returncode == 0 or not check, f"{script}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done.stdout.strip() if done.returncode == 0 else None

    def documented(self, commands):
        """Runs commands that the manual has word for word. Only the ports are changed, and `up` is detached."""
        assert commands in MANUAL
        commands = commands.replace("localhost:8000", f"localhost:{self.ports[8000]}")
        return self.shell(commands.replace("compose up", "compose up --detach"))

    def containers(self, service=""):
        """Returns Docker's description of each container of a service, or of all the services."""
        return json.loads(self.shell(f"docker inspect $(docker compose ps --all --quiet {service})"))

    def wait_until_healthy(self, *services):
        def are_healthy():
            states = [container["State"] for container in self.containers(" ".join(services))]
            return all(state["Running"] and state["Health"]["Status"] == "healthy" for state in states)

        self.wait_until(are_healthy)

    def wait_for_learner(self):
        """Waits until the learner has finished its run."""
        self.wait_until(lambda: self.containers("learner")[0]["State"]["Status"] == "exited")
        assert self.containers("learner")[0]["State"]["ExitCode"] == 0, self.log("learner")[-3000:]

    def wait_until(self, condition):
        """Polls a condition. It fails early if a service keeps failing, since the condition may then never hold."""

        def holds():
            for container in self.containers():
                service = container["Config"]["Labels"]["com.docker.compose.service"]
                assert container["RestartCount"] < _MAX_RESTARTS, self.log(service)[-3000:]
            return condition()

        wait_until(holds, PATIENCE_SECONDS, poll_seconds=2)

    def crash(self, service):
        """Kills the main process of a service's first container, and waits until Docker has restarted that.

        `docker kill` would not do, since Docker restarts no container that was stopped on purpose.
        """
        container = self.containers(service)[0]
        self.shell(f"docker exec {container['Id']} sh -c 'kill -KILL $(cat /proc/1/task/1/children)'", check=False)
        self.wait_until(lambda: self.containers(service)[0]["RestartCount"] > container["RestartCount"])

    def log(self, service):
        return self.shell(f"docker compose logs --no-log-prefix {service} 2>&1")

    def metrics(self, run):
        """Returns the rows that a run has logged so far."""
        text = self.shell(f"docker compose cp learner:/runs/{run}/metrics.jsonl - | tar -xO", check=False) or ""
        return [json.loads(line) for line in text.splitlines() if line.endswith("}")]

    def rl_step(self, run):
        return max((row["step"] for row in self.metrics(run) if row["stage"] == "rl"), default=0)

    def secret(self, name):
        return self.shell(f"docker compose exec -T ray-head capcritic token --of {name}")

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def live_actors(self):
        """Returns the names of the living actors in Ray's dashboard."""
        headers = {"Authorization": f"Bearer {self.secret('ray')}"}
        answer = httpx.get(f"{self.url(8265)}/logical/actors", headers=headers, timeout=120).json()
        return [actor["name"] for actor in answer["data"]["actors"].values() if actor["state"] == "ALIVE"]
