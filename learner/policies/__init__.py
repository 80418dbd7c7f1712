"""The captioners by name. A new one is one file and a line here."""

from capcritic.learner.policies.att2in import Att2inCaptioner
from capcritic.learner.policies.attentive import AttentiveCaptioner
from capcritic.learner.policies.conv import ConvCaptioner
from capcritic.learner.policies.fc import FcCaptioner
from capcritic.learner.policies.guided import GuidedCaptioner
from capcritic.learner.policies.lstm import LstmCaptioner

CAPTIONERS: dict[str, type[LstmCaptioner | ConvCaptioner]] = {
    "fc": FcCaptioner,
    "att": Att2inCaptioner,
    "guided": GuidedCaptioner,
    "attentive": AttentiveCaptioner,
    "conv": ConvCaptioner,
}
