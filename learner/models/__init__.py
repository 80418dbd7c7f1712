"""The captioners by name. A new one is one file and a line here."""

from capcritic.learner.models.att2in import Att2inCaptioner
from capcritic.learner.models.attentive import AttentiveCaptioner
from capcritic.learner.models.conv import ConvCaptioner
from capcritic.learner.models.fc import FcCaptioner
from capcritic.learner.models.guided import GuidedCaptioner
from capcritic.learner.models.lstm import LstmCaptioner

CAPTIONERS: dict[str, type[LstmCaptioner | ConvCaptioner]] = {
    "fc": FcCaptioner,
    "att": Att2inCaptioner,
    "guided": GuidedCaptioner,
    "attentive": AttentiveCaptioner,
    "conv": ConvCaptioner,
}
