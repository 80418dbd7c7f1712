"""What a cluster's node is for. It carries that as a Ray label."""

from typing import Literal

Role = Literal["head", "scorer", "embedder", "learner"]
ROLE_LABEL = "capcritic-role"
# These have neither the data nor the run's folder, so no learner goes there.
SERVING_ROLES: tuple[Role, ...] = ("scorer", "embedder")
