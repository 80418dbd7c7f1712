"""The count of what a remote model has cost."""

from dataclasses import astuple, dataclass


@dataclass
class Usage:
    """The calls and tokens of one remote model, since its client started."""

    calls: int = 0
    """The calls that the server answered, including those that probed it."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached: int = 0
    """The questions that needed no call, because they had been asked before."""
    retries: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def describe(self) -> str:
        return (
            f"{self.calls:,} calls with {self.prompt_tokens:,} prompt tokens and {self.completion_tokens:,} completion "
            f"tokens, {self.cached:,} answers from the cache, and {self.retries:,} retries"
        )
