"""The Python client of `capcritic serve`, with its request, answer and error types. See docs/service.md."""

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
