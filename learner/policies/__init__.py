"""The captioners by name. A new one is a class and a line here."""

from capcritic.learner.policies import lstm
from capcritic.learner.policies.conv import ConvCaptioner

CAPTIONERS: dict[str, type[lstm.LstmCaptioner | ConvCaptioner]] = {
    "fc": lstm.FcCaptioner,
    "att": lstm.Att2inCaptioner,
    "guided": lstm.GuidedCaptioner,
    "attentive": lstm.AttentiveCaptioner,
    "conv": ConvCaptioner,
}
