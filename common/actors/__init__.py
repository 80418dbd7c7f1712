"""A fault-tolerant pool of Ray actors. One process supervises the pool, and any process of the job can call it.

An actor holds no state that it cannot rebuild, and its answer is a pure function of the call. So any call can be
retried, or hedged by sending it to two actors at once.
"""

from typing import Literal

Role = Literal["head", "scorer", "embedder", "learner"]
"""The job that a node was started for."""

ROLE_LABEL = "capcritic-role"
"""The Ray node label that holds a node's role."""

SERVING_ROLES: tuple[Role, ...] = ("scorer", "embedder")
"""The roles that only serve rewards. Such nodes have neither the data nor the run's folder, so they get no learner."""
