"""The captioners, their decoding, and their vocabularies. Nothing here knows about rewards."""

from capcritic.learner.policies import lstm
from capcritic.learner.policies.conv import ConvCaptioner

CAPTIONERS: dict[str, type[lstm.LstmCaptioner | ConvCaptioner]] = {
    "fc": lstm.FcCaptioner,
    "att": lstm.Att2inCaptioner,
    "guided": lstm.GuidedCaptioner,
    "attentive": lstm.AttentiveCaptioner,
    "conv": ConvCaptioner,
}
"""The built-in captioners, by the name that `model.kind` takes. To add one, write a class and list it here."""
