"""Builds an evaluation's signature: one line, like sacrebleu's, that identifies all that the scores depend on.

People quote signatures beside their scores, so the text for the same evaluation must never change.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from capcritic.common.completions import Extract
from capcritic.common.completions.setting import is_pattern
from capcritic.common.readers.rows import normalize_split_name
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.settings import set_setting_names
from capcritic.reward_server.rewards.traits import get_traits
from capcritic.reward_server.scoring.prepared_set import PreparedSet
from capcritic.reward_server.sets.caption_set import CaptionSet

# Increase this whenever the same files and settings would get different scores.
METRICS_VERSION = 3
DIGEST_LENGTH = 12


def format_signature(
    prepared: PreparedSet,
    *,
    fingerprints: Mapping[str, str],
    tokenizer: str,
    idf_corpus: CaptionSet | None,
    split: str | None,
    extract: Extract,
) -> str:
    """Returns the signature of an evaluation against `prepared`, as `name:value` fields joined by `|`."""
    fields: dict[str, object] = {"capcritic": METRICS_VERSION, "tok": tokenizer}
    if any("corpus" in reward.needs for reward, _ in prepared.rewards.values()):
        # `derived` caches the digest, since a server uses one large corpus for many evaluations.
        fields["idf"] = idf_corpus.derived(_digest_references) if idf_corpus else "refs"
    if split:
        fields["split"] = normalize_split_name(split)
    if is_pattern(extract):
        fields["extract"] = _digest_groups([[extract]])
    elif extract is not True:
        fields["extract"] = extract or "none"

    for name, (reward, _) in prepared.rewards.items():
        if fingerprints[name]:
            fields[name] = _describe_metric(reward, fingerprints[name])

    data = prepared.data
    fields["images"] = len(data.ids)
    fields["refs"] = _digest_references(data) if data.references else "none"
    if data.photos:
        fields["photos"] = _digest_groups([photo.digest] for photo in data.photos)
    return "|".join(f"{name}:{value}" for name, value in fields.items())


def _describe_metric(reward: Reward, fingerprint: str) -> str:
    """Returns a digest of the metric's fingerprint and per-set settings, after its model's name if it cites one."""
    per_set_names = set_setting_names(reward)
    per_set_settings = {name: value for name, value in reward.settings if name in per_set_names}
    digest = _digest_groups([[fingerprint, repr(per_set_settings)]])

    model_name = get_traits(reward).cited_model
    return f"{model_name}@{digest}" if model_name else digest


def _digest_references(data: CaptionSet) -> str:
    """Returns a digest that is the same for the same captions, whatever their file's format, ids and order."""
    return _digest_groups(data.references)


def _digest_groups(groups: Iterable[Sequence[str]]) -> str:
    """Returns a short hash of groups of texts. The order of the groups, and within a group, does not matter."""
    joined_groups = sorted("\0".join(sorted(texts)) for texts in groups)
    content = "\0\0".join(joined_groups).encode(errors="surrogatepass")
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
