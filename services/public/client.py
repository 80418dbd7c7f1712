"""The client of `capcritic serve`, and what it answers with. docs/service.md is its manual."""

from capcritic.common.errors import DeadlineError, RequestError
from capcritic.reward_server.service.client import RewardClient
from capcritic.reward_server.service.messages import EvaluateAnswer, ScoreAnswer, ScoreItem, ServiceInfo
from capcritic.reward_server.sets.summary import SetSummary

__all__ = [
    "DeadlineError",
    "EvaluateAnswer",
    "RequestError",
    "RewardClient",
    "ScoreAnswer",
    "ScoreItem",
    "ServiceInfo",
    "SetSummary",
]
