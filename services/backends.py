"""Starting the reward back end that a run asks for."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec

from capcritic.common.console import say
from capcritic.common.errors import needs_extra
from capcritic.common.messages import RewardBackend
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.local_ray import local_ray


def require_backend(name: str) -> None:
    """Fail now, and not after the features are extracted. Ray is not imported: its guards are not yet set."""
    with needs_extra("train"):
        if name == "ray" and find_spec("ray") is None:
            raise ModuleNotFoundError(name="ray")


@contextmanager
def reward_backend(name: str, sets: Sequence[ReferenceSet], actors: int) -> Iterator[RewardBackend]:
    if name == "inline":
        yield InlineRewards(sets)
        return
    say(f"Starting a local Ray with {actors} reward actor(s).")
    with local_ray(cpus=actors, shared_bytes=sum(references.nbytes for references in sets)):
        from capcritic.reward_server.pool import RayRewards

        with closing(RayRewards(sets, actors)) as pool:
            yield pool
