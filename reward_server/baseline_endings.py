"""Guesses whether baseline captions ended or were cut off, for a caller that reports this only for its samples."""

import math
from typing import Any

from capcritic.common.readers.prose import has_sentence_ending
from capcritic.reward_server.scorer_arguments import json_safe_text, to_python


def guess_baseline_endings(baseline_captions: list[Any], samples: list[Any], samples_ended: list[Any]) -> list[bool]:
    """Returns whether each baseline caption is likely to have ended, and not to have been cut off.

    A baseline caption that equals a sample ended if that sample did. Any other baseline caption counts as cut off if it
    stops in mid-sentence, and has at least as many words as some sample that was cut off.

    A wrong guess adds variance but no bias, because a baseline shifts all of an image's advantages by the same amount.
    """
    ended_by_caption = {}
    for sample, ended in zip(samples, samples_ended, strict=True):
        ended_by_caption[json_safe_text(sample)] = bool(to_python(ended))

    cut_off_lengths = [len(sample.split()) for sample, ended in ended_by_caption.items() if not ended]
    shortest_cut_off_length = min(cut_off_lengths, default=math.inf)

    distinct_baselines = {json_safe_text(caption) for caption in baseline_captions if caption is not None}
    for caption in distinct_baselines - ended_by_caption.keys():
        is_under_the_limit = len(caption.split()) < shortest_cut_off_length
        ended_by_caption[caption] = is_under_the_limit or has_sentence_ending(caption)

    return [ended_by_caption.get(caption, True) for caption in baseline_captions]
