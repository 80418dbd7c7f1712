"""What an audit knows about one caption, and the order in which it lists them."""

from dataclasses import dataclass, field
from enum import StrEnum

from capcritic.common.dataset import Example
from capcritic.reward_server.rewards.base import Span


class Problem(StrEnum):
    """What can be wrong with a caption, from the gravest to the mildest."""

    UNREADABLE_PHOTO = "unreadable photo"
    EMPTY = "empty"
    REFUSAL = "refusal"
    LOOPING = "looping"
    CUT_OFF = "cut off"
    OTHER_LANGUAGE = "other language"
    UNSUPPORTED = "unsupported"
    DUPLICATE = "duplicate"


_RANK_OF_PROBLEM = {problem: rank for rank, problem in enumerate(Problem)}


@dataclass(slots=True)
class Entry:
    """One caption of one photo."""

    example: Example
    caption: str
    problems: list[Problem] = field(default_factory=list)
    score: float | None = None
    """The caption's reward, or None if it was not scored."""
    weakest_claim: Span | None = None
    """The place and the credit of the claim that earned least, if the reward gives credit by claim."""
    false_claims: list[Span] = field(default_factory=list)
    """The claims whose credit is below the audit's threshold."""

    @property
    def support(self) -> float | None:
        """The credit of the weakest claim, or else the score. One invention does not hide among many true claims."""
        return self.weakest_claim[2] if self.weakest_claim else self.score

    def sort_key(self) -> tuple[int, float]:
        """Returns a key that is lower for a worse caption."""
        gravest = min((_RANK_OF_PROBLEM[problem] for problem in self.problems), default=len(Problem))
        return gravest, self.support or 0
