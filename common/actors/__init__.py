"""A pool of Ray actors that heals itself. One process keeps it staffed, and any process of the job sends it work.

An actor holds nothing that it cannot rebuild, and an answer is a pure function of its call, so any call may be sent
again, or to two actors at once.
"""

from typing import Literal

Role = Literal["head", "scorer", "embedder", "learner"]
ROLE_LABEL = "capcritic-role"
# These have neither the data nor the run's folder, so no learner goes there.
SERVING_ROLES: tuple[Role, ...] = ("scorer", "embedder")
