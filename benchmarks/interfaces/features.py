"""The features that are timed, each with its inputs, and with its interfaces and their peers."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from benchmarks.interfaces import ours, peers
from benchmarks.interfaces.contestant import Contestant
from benchmarks.interfaces.inputs import Size, in_cyrillic, in_han


@dataclass(frozen=True)
class Feature:
    """Something that users compute."""

    name: str
    metrics: list[str]
    sizes: list[Size]
    interfaces: dict[str, tuple[Contestant, Contestant]]
    """Our contestant and its peer, by the name of the interface."""
    settings: dict[str, Any] = field(default_factory=dict)


def _evaluation_interfaces(peer: Contestant) -> dict[str, tuple[Contestant, Contestant]]:
    return {
        "command": (ours.evaluate_command, partial(peers.as_script, peer)),
        "`evaluate`": (ours.evaluate_function, peer),
        "`Accumulator`": (ours.accumulator, peer),
    }


_TINY_SYSTEM = Size("tiny", images=8, references=5, sentences=1, images_per_call=8)
_LARGE_SYSTEM = Size("large", images=100, references=20, sentences=5, images_per_call=100)
_TINY_STEP = Size("tiny", images=8, references=5, sentences=1, images_per_call=1, captions_per_image=4)
_LARGE_STEP = Size("large", images=500, references=20, sentences=5, images_per_call=16, captions_per_image=8)
_TINY_PHOTO_STEP = replace(_TINY_STEP, has_photos=True)

FEATURES = [
    Feature(
        "BLEU, ROUGE-L and CIDEr",
        ["bleu", "rouge_l", "cider"],
        [_TINY_SYSTEM, _LARGE_SYSTEM],
        _evaluation_interfaces(peers.coco_metrics) | {"HTTP": (ours.evaluate_over_http, peers.coco_metrics)},
    ),
    Feature(
        "Comparing two systems",
        ["bleu", "rouge_l", "cider"],
        [_TINY_SYSTEM, replace(_LARGE_SYSTEM, images=50, images_per_call=50)],
        {
            "command": (ours.compare_command, partial(peers.as_script, peers.coco_comparison)),
            "`compare`": (ours.compare_function, peers.coco_comparison),
        },
    ),
    Feature(
        "chrF in Chinese characters",
        ["chrf"],
        [replace(_TINY_SYSTEM, script=in_han), replace(_LARGE_SYSTEM, script=in_han)],
        _evaluation_interfaces(peers.sacrebleu_chrf),
    ),
    Feature(
        "BERTScore",
        ["bertscore"],
        [_TINY_SYSTEM, Size("large", images=96, references=2, sentences=5, images_per_call=32)],
        _evaluation_interfaces(peers.bert_score_package),
        settings={"bertscore": {"model": "sentence-transformers/all-MiniLM-L6-v2", "layer": 6}},
    ),
    Feature(
        "METEOR",
        ["meteor"],
        [_TINY_SYSTEM, replace(_LARGE_SYSTEM, images=16, images_per_call=16)],
        {
            "command": (ours.evaluate_command, partial(peers.as_script, peers.coco_meteor)),
            "`Scorer`": (ours.scorer, peers.coco_meteor),
        },
    ),
    Feature(
        "CIDEr-D as a reward",
        ["cider"],
        [_TINY_STEP, _LARGE_STEP, replace(_LARGE_STEP, name="large, Cyrillic", script=in_cyrillic)],
        {
            "`Scorer`": (ours.scorer, peers.coco_cider_reward),
            "TRL": (ours.trl_adapter, peers.coco_cider_reward),
            "verl": (ours.verl_adapter, peers.coco_cider_reward),
            "HTTP": (ours.scorer_over_http, peers.coco_cider_over_http),
        },
    ),
    Feature(
        "`image_match`",
        ["image_match"],
        [
            _TINY_PHOTO_STEP,
            replace(_TINY_PHOTO_STEP, name="large", images_per_call=2, captions_per_image=8, enlarges_photos=True),
        ],
        {
            "`Scorer`": (ours.scorer, peers.siglip_loop),
            "TRL": (ours.trl_adapter, peers.siglip_loop),
            "TRL over HTTP": (ours.trl_adapter_over_http, peers.siglip_loop),
        },
    ),
]
