"""The client of `capcritic serve`, and what it answers with. docs/service.md is its manual."""

from capcritic.common.errors import DeadlineError, RequestError
from capcritic.common.messages import ScoreAnswer, ScoreItem
from capcritic.reward_server.http.bodies import EvaluateAnswer, ServiceInfo
from capcritic.reward_server.http.client import RewardClient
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
