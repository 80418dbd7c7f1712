"""Assigns a pool's actors to nodes, and checks that the cluster has the resources for them."""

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
"""One entry of `ray.nodes()`."""


@dataclass(frozen=True)
class Slot:
    """The place and resources of one actor. A replacement actor takes over the same slot."""

    index: int
    """The number that tells apart the slots of one node."""
    gpus: float
    node_id: str | None = None
    """The node that the actor must run on, or None to let Ray choose."""
    cpus: int | None = None
    """The actor's share of that node's CPUs, or None if Ray chooses the node."""

    def ray_options(self) -> dict[str, Any]:
        """Returns the Ray actor options that put an actor in this slot."""
        if self.node_id is None:
            return {"num_cpus": 1, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}

        # A node with a role is dedicated to this work, so no CPU is reserved: an endpoint and any runs share it.
        node_affinity = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        return {"num_cpus": 0, "num_gpus": self.gpus, "scheduling_strategy": node_affinity}


@dataclass(frozen=True)
class Placement:
    """A request for some number of actors, on the nodes that suit their role."""

    role: Role
    count: int | None
    """The number of actors.

    None means an actor for each CPU of the nodes with the role, or a single actor if no node has the role.
    """
    gpus: float = 0
    """The number of GPUs that each actor asks for, which may be a fraction."""
    gpu_optional: bool = False
    """Whether the actors run without a GPU if no eligible node has one."""

    def slots(self) -> list[Slot]:
        """Returns one slot for each actor, spread over the nodes that are alive now."""
        nodes = _nodes_with_role(self.role)
        gpus = self.gpus_per_actor()
        if not nodes:
            return [Slot(index, gpus) for index in range(self.count or 1)]

        cpus_by_node = {}
        for node in nodes:
            if _resource_amount(node, "GPU") >= gpus:
                cpus_by_node[node["NodeID"]] = max(int(_resource_amount(node, "CPU")), 1)

        slots = []
        for node_id, actor_count in _assign_round_robin(cpus_by_node, self.count).items():
            cpus_per_actor = max(cpus_by_node[node_id] // actor_count, 1)
            for index in range(actor_count):
                slots.append(Slot(index, gpus, node_id=node_id, cpus=cpus_per_actor))
        return slots

    def require_resources(self, resource_wait_seconds: float = 0) -> None:
        """Raises `SettingError` if the cluster still lacks the resources for the actors after `resource_wait_seconds`.

        Ray itself would wait for them forever.
        """
        give_up_at = time.monotonic() + resource_wait_seconds
        while True:
            shortage = self._describe_shortage()
            if shortage is None:
                return
            if time.monotonic() >= give_up_at:
                raise SettingError(shortage)
            time.sleep(1)

    def gpus_per_actor(self) -> float:
        """Returns the number of GPUs that each actor gets, which is 0 if GPUs are optional and the cluster has none."""
        if self.gpu_optional and not any(_resource_amount(node, "GPU") for node in self._eligible_nodes()):
            return 0
        return self.gpus

    def _describe_shortage(self) -> str | None:
        """Returns an error message if the cluster has too few GPUs or CPUs for the actors, or else None."""
        nodes = self._eligible_nodes()
        actor_count = self.count or 1
        free_resources = ray.available_resources()
        has_dedicated_nodes = self.role in SERVING_ROLES and bool(_nodes_with_role(self.role))
        needs_per_actor = {"GPU": self.gpus_per_actor(), "CPU": 0 if has_dedicated_nodes else 1}

        for resource, per_actor in needs_per_actor.items():
            if not per_actor:
                continue
            total_needed = actor_count * per_actor
            requirement = f"The {self.role}s need {total_needed:g} {resource}(s)"

            amounts = [_resource_amount(node, resource) for node in nodes]
            actors_that_fit = sum(amount // per_actor for amount in amounts)
            if actors_that_fit < actor_count:
                return f"{requirement}, and the cluster's nodes that may take them have {sum(amounts):g}."

            free_amount = free_resources.get(resource, 0)
            if free_amount < total_needed:
                return f"{requirement}, and the cluster has {free_amount:g} free."
        return None

    def _eligible_nodes(self) -> list[Node]:
        if self.role in SERVING_ROLES:
            return _nodes_with_role(self.role) or _alive_nodes()
        return [node for node in _alive_nodes() if node["Labels"].get(ROLE_LABEL) not in SERVING_ROLES]


def _assign_round_robin(cpus_by_node: dict[str, int], actor_count: int | None) -> Counter[str]:
    """Returns the number of actors for each node. No CPU gets a second actor until every CPU has one."""
    node_of_each_cpu = []
    for cpu_index in range(max(cpus_by_node.values(), default=0)):
        for node_id, cpu_count in cpus_by_node.items():
            if cpu_index < cpu_count:
                node_of_each_cpu.append(node_id)

    return Counter(islice(cycle(node_of_each_cpu), actor_count or len(node_of_each_cpu)))


def _alive_nodes() -> list[Node]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return sorted(nodes, key=lambda node: node["NodeID"])


def _nodes_with_role(role: Role) -> list[Node]:
    return [node for node in _alive_nodes() if node["Labels"].get(ROLE_LABEL) == role]


def _resource_amount(node: Node, resource: str) -> float:
    return node["Resources"].get(resource, 0)
