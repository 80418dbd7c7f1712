"""Where a pool's actors go, and whether a cluster has room for them."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from capcritic.common.actors import ROLE_LABEL, SERVING_ROLES, Role
from capcritic.common.errors import SettingError

Node = dict[str, Any]


@dataclass(frozen=True)
class Slot:
    number: int
    gpus: float
    node: str | None = None
    """None leaves the choice to Ray."""
    cpus: int | None = None
    """Its share of that node."""

    def options(self) -> dict[str, Any]:
        if self.node is None:
            return {"num_cpus": 1, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}
        # A node with a role is there for this work, so nothing is reserved: an endpoint and any runs share it.
        on_node = NodeAffinitySchedulingStrategy(self.node, soft=False)
        return {"num_cpus": 0, "num_gpus": self.gpus, "scheduling_strategy": on_node}


@dataclass(frozen=True)
class Placement:
    role: Role
    count: int | None
    """None: one for each CPU of the nodes that have the role, or one in all if there are none."""
    gpus: float = 0
    """For each actor."""
    gpu_optional: bool = False

    def slots(self) -> list[Slot]:
        nodes, gpus = _nodes_of(self.role), self.gpus_each()
        if not nodes:
            return [Slot(number, gpus) for number in range(self.count or 1)]
        cpus = {node["NodeID"]: max(int(_has(node, "CPU")), 1) for node in nodes if _has(node, "GPU") >= gpus}
        in_turn = [node for turn in range(max(cpus.values(), default=0)) for node in cpus if turn < cpus[node]]
        counts = Counter(islice(cycle(in_turn), self.count or len(in_turn)))
        return [
            Slot(n, gpus, node, max(cpus[node] // count, 1)) for node, count in counts.items() for n in range(count)
        ]

    def require_room(self, patience_seconds: float = 0) -> None:
        """Ray would wait for ever for resources that are not there."""
        end = time.monotonic() + patience_seconds
        while shortage := self._shortage():
            if time.monotonic() >= end:
                raise SettingError(shortage)
            time.sleep(1)

    def gpus_each(self) -> float:
        return 0 if self.gpu_optional and not any(_has(node, "GPU") for node in self._candidates()) else self.gpus

    def _shortage(self) -> str | None:
        nodes, count, free = self._candidates(), self.count or 1, ray.available_resources()
        reserves_a_cpu = self.role not in SERVING_ROLES or not _nodes_of(self.role)
        for resource, each in (("GPU", self.gpus_each()), ("CPU", int(reserves_a_cpu))):
            needed = f"The {self.role}s need {count * each:g} {resource}(s)"
            if each and sum(_has(node, resource) // each for node in nodes) < count:
                total = sum(_has(node, resource) for node in nodes)
                return f"{needed}, and the cluster's nodes that may take them have {total:g}."
            if free.get(resource, 0) < count * each:
                return f"{needed}, and the cluster has {free.get(resource, 0):g} free."
        return None

    def _candidates(self) -> list[Node]:
        if self.role in SERVING_ROLES:
            return _nodes_of(self.role) or _alive_nodes()
        return [node for node in _alive_nodes() if node["Labels"].get(ROLE_LABEL) not in SERVING_ROLES]


def _alive_nodes() -> list[Node]:
    return sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])


def _nodes_of(role: Role) -> list[Node]:
    return [node for node in _alive_nodes() if node["Labels"].get(ROLE_LABEL) == role]


def _has(node: Node, resource: str) -> float:
    return node["Resources"].get(resource, 0)
