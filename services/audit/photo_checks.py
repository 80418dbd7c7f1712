"""Checks that each photo can be read, and scores its captions against it."""

from collections.abc import Sequence
from pathlib import Path

from capcritic.common.console import progress, say
from capcritic.common.errors import DataError
from capcritic.embedder.images.files import check_image
from capcritic.reward_server.rewards.base import Span
from capcritic.reward_server.scorer import Scorer
from capcritic.services.audit.entries import Entry, Problem

_PHOTOS_PER_BATCH = 32


def check_against_photos(entries: Sequence[Entry], scorer: Scorer | None, min_support: float) -> None:
    """Adds the scores, and the problems that they show, to the entries. Without a scorer, it only opens the photos."""
    entries_by_photo: dict[Path, list[Entry]] = {}
    for entry in entries:
        entries_by_photo.setdefault(entry.example.path, []).append(entry)
    photos = list(entries_by_photo)

    with progress("Checking photos", len(photos)) as advance:
        for start in range(0, len(photos), _PHOTOS_PER_BATCH):
            batch = photos[start : start + _PHOTOS_PER_BATCH]
            to_score = []
            for photo in batch:
                if _is_readable(photo):
                    to_score += [entry for entry in entries_by_photo[photo] if Problem.EMPTY not in entry.problems]
                    continue
                for entry in entries_by_photo[photo]:
                    entry.problems.append(Problem.UNREADABLE_PHOTO)

            if scorer and to_score:
                _score(to_score, scorer, min_support)
            advance(len(batch), "")


def _is_readable(photo: Path) -> bool:
    try:
        check_image(photo)
    except DataError as error:
        say(str(error))
        return False
    return True


def _score(entries: Sequence[Entry], scorer: Scorer, min_support: float) -> None:
    details = scorer.details([entry.caption for entry in entries], images=[entry.example.path for entry in entries])
    for row, entry in enumerate(entries):
        claims: list[Span] = []
        if details.spans:
            for spans in details.spans[row].by_reward.values():
                claims += spans

        entry.score = details.rewards[row]
        entry.weakest_claim = min(claims, key=lambda claim: claim[2], default=None)
        entry.false_claims = [claim for claim in claims if claim[2] < min_support]
        if entry.support is not None and entry.support < min_support:
            entry.problems.append(Problem.UNSUPPORTED)
