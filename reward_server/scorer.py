"""`capcritic.Scorer`: rewards for a training loop of one's own."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self, TypedDict, Unpack

from capcritic.common.batching import in_a_thread
from capcritic.common.console import say, tell
from capcritic.common.errors import DataError, RequestError, SettingError, suggest
from capcritic.common.messages import AnswerItem, Baseline, ScoreAnswer, ScoreItem, ScoreRequest, checked
from capcritic.common.readers import Captions, read_references
from capcritic.common.readers.cells import references_in
from capcritic.common.readers.joined_references import require_separate
from capcritic.common.readers.keys import checked_id
from capcritic.common.readers.options import Reading, ReadingKeywords
from capcritic.common.tokenizer import AUTO, tokenizer_named
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.backends.remote import RemoteRewards, is_a_url
from capcritic.reward_server.http.bodies import LimitedRequest
from capcritic.reward_server.rewards import registry
from capcritic.reward_server.rewards.own import Given, is_own
from capcritic.reward_server.rewards.registry import BUILT_IN, OPTIONS, Weights, name_of
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import photo_of, photos_of, set_of
from capcritic.reward_server.sets.summary import summarize

_OF_A_REQUEST = {"end_token", "extract", "filler_penalty", "reference_set", *OPTIONS}
_OF_READING = ReadingKeywords.__optional_keys__
_LOCAL = {"split", "tokenizer", "images", "device", *BUILT_IN, *_OF_READING} - {"extract", "reference_separator"}
_PER_CAPTION = ("image_ids", "references", "images", "ended", "baseline_captions")
_Answerer = Callable[[ScoreRequest], ScoreAnswer]


class Columns(TypedDict, total=False):
    """What is known of the captions. Each list has an entry for each caption."""

    image_ids: Iterable[Any] | None
    references: Iterable[Any] | None
    images: Iterable[Any] | None
    """Paths, files' bytes or PIL images."""
    ended: Iterable[Any] | None
    """False for a caption that was cut off. Given these, the end of a caption is scored as a word."""
    baseline: Baseline | None
    """`leave-one-out` or `group`, among the captions of each image."""
    baseline_captions: Iterable[str] | None
    """In place of that, the caption whose reward is subtracted, such as the image's greedy one."""


@dataclass(frozen=True)
class Scores:
    """Each list has a number for each caption."""

    rewards: list[float]
    components: dict[str, list[float]]
    """Each reward before it is weighted."""
    baselines: list[float] | None
    advantages: list[float] | None


@dataclass(frozen=True)
class Label:
    """What a caption is scored against: the references of an image in the set, or its own."""

    image_id: str = ""
    references: tuple[str, ...] | None = None

    @classmethod
    def of(cls, image_id: Any, references: Any, reading: Reading) -> Self | None:
        """None if it has neither, as a row of another task has."""
        try:
            known_as = checked_id(plain(image_id))
            texts = [text for text in references_in(plain(references), reading.reference_separator) if text.strip()]
        except DataError as error:
            raise RequestError(f"In a label, {error}") from None
        if not texts and known_as is None:
            return None
        return cls("" if known_as is None else str(known_as), tuple(texts) or None)


class Scorer:
    """Scores captions with a weighted sum of rewards. It can be pickled, and threads may share one.

    `references` are as `capcritic.evaluate` takes them; or a service's URL; or None, where each call brings what the
    rewards need. docs/python.md lists the options.
    """

    def __init__(self, references: Captions | None = None, rewards: Weights = "cider", **options: Any) -> None:
        known = {"wait", *_OF_A_REQUEST, *_OF_READING, *_LOCAL}
        if unknown := sorted(name for name in options.keys() - known if not is_own(name)):
            raise SettingError(f"There is no option '{unknown[0]}'. {suggest(unknown[0], known)}")
        options = {name: value for name, value in options.items() if value is not None}
        self.reading = Reading.of(**{name: options[name] for name in _OF_READING & options.keys()})
        given, of_request = registry.weights_of(rewards), {key: options[key] for key in _OF_A_REQUEST & options.keys()}
        weights = {name_of(each): weight for each, weight in given.items()}
        self._request = checked(LimitedRequest, items=[], rewards=weights, **of_request)
        self.weights, self._has_scored = self._request.rewards, False
        self._answer = (_remote if is_a_url(references) else _local)(references, given, options, self.reading)

    def score(self, captions: Iterable[str], **columns: Unpack[Columns]) -> list[float]:
        """One number for each caption."""
        return self.details(captions, **columns).rewards

    def details(self, captions: Iterable[str], **columns: Unpack[Columns]) -> Scores:
        """With each reward's part, and given a baseline, the advantages."""
        return self._planned(captions, columns)()

    def submit(self, captions: Iterable[str], **columns: Unpack[Columns]) -> Future[Scores]:
        """`details`, without waiting. The arguments are read before this returns."""
        return in_a_thread(self._planned(captions, columns))

    def answer(self, items: list[ScoreItem], **fields: Any) -> list[AnswerItem]:
        """`fields` are those of the request that this call sets."""
        # Only at the start, so that one odd row does not stop a run that is under way.
        if not self._has_scored and self.reading.reference_separator is None:
            require_separate([*{tuple(item.references) for item in items if item.references}], "The data set")
        self._has_scored = True
        fields |= {name: getattr(self._request, name) for name in self._request.model_fields_set}
        return self._answer(checked(ScoreRequest, **fields | {"items": items})).items

    def _planned(self, captions: Iterable[str], columns: Mapping[str, Any]) -> Callable[[], Scores]:
        if unknown := sorted(columns.keys() - Columns.__optional_keys__):
            raise SettingError(f"There is no argument '{unknown[0]}'. {suggest(unknown[0], Columns.__optional_keys__)}")
        texts = _column("captions", captions)
        given = {key: _column(key, columns[key], len(texts)) for key in _PER_CAPTION if columns.get(key) is not None}
        baseline: Any = columns.get("baseline") or ("greedy" if "baseline_captions" in given else None)
        ids, references, images, ended, others = (given.get(key, [None] * len(texts)) for key in _PER_CAPTION)
        # The same path or object stands beside each of an image's captions, and is read once.
        photos = {_identity(each): each for each in images if each is not None}
        photos = {key: photo_of(each) for key, each in photos.items()}
        groups: dict[tuple[Any, ...], list[int]] = {}
        for row, (image_id, own, image, other) in enumerate(zip(ids, references, images, others, strict=True)):
            label = Label.of(image_id, own, self.reading) or Label()
            groups.setdefault((label, photos.get(_identity(image)), other), []).append(row)
        if baseline and (Label(), None, None) in groups:
            raise RequestError("A baseline compares the captions of one image, so say which: give image_ids.")
        items = [
            checked(
                ScoreItem,
                image_id=label.image_id,
                references=label.references and list(label.references),
                image=photo,
                captions=[sendable(texts[row]) for row in rows],
                ended=[plain(ended[row]) for row in rows] if "ended" in given else None,
                baseline_caption=other and sendable(other),
            )
            for (label, photo, other), rows in groups.items()
        ]
        order = [row for rows in groups.values() for row in rows]
        return partial(self._scores, items, order, baseline, "ended" in given)

    def _scores(self, items: list[ScoreItem], order: list[int], baseline: Baseline | None, end_token: bool) -> Scores:
        answers = self.answer(items, baseline=baseline, end_token=end_token)

        def in_order(by_item: Iterable[Sequence[float] | None]) -> list[float]:
            return [value for _, value in sorted(zip(order, chain(*filter(None, by_item)), strict=True))]

        components = {name: in_order(each.components[name] for each in answers) for name in self.weights}
        baselines = in_order(each.baselines for each in answers) if baseline else None
        advantages = in_order(each.advantages for each in answers) if baseline else None
        return Scores(in_order(each.rewards for each in answers), components, baselines, advantages)


def _remote(url: Any, rewards: Iterable[Given], options: Mapping[str, Any], _: Reading) -> _Answerer:
    if local := sorted(name for name in options if name in _LOCAL or is_own(name)):
        raise SettingError(f"{local[0]}= is for local references. On a server, its operator or the set decides it.")
    for each in rewards:
        if not isinstance(each, str):
            raise SettingError(f"A service runs no code of its clients. Serve {name_of(each)}, and give that name.")
        if not is_own(name_of(each)):
            registry.built_in(each)
    return RemoteRewards(url, options.get("wait", 300)).answer


def _local(references: Any, given: Iterable[Given], options: Mapping[str, Any], reading: Reading) -> _Answerer:
    if "reference_set" in options:
        raise SettingError("reference_set= names a set on a server, so it goes with a URL.")
    rewards = registry.find_rewards(given, registry.tables_among(options))
    tokenizer, images = tokenizer_named(options.get("tokenizer", AUTO)), options.get("images")
    if references is None:
        for name, reward in ((name, each) for name, each in rewards.items() if "corpus" in each.needs):
            raise SettingError(f"{name} needs a corpus, since {reward.why_a_corpus}. Give Scorer all your references.")
        if not isinstance(images := images or {}, Mapping):
            raise SettingError("With no references to name the photos, images= is a dict of them by id.")
        data = CaptionSet([*map(str, images)], (), [*map(photo_of, images.values())], tokenizer)
    else:
        told: list[str] = []
        rows = read_references(references, reading, options.get("split"), told)
        tell(*told)
        data = set_of(rows, tokenizer, photos=photos_of(rows, references, images) if images else ())
        if not images and any("photo" in each.needs for each in rewards.values()):
            with suppress(DataError):  # They may come with each call instead.
                data = replace(data, photos=photos_of(rows, references, None))
        for warning in summarize(data).warnings if any("corpus" in each.needs for each in rewards.values()) else ():
            say(f"Warning: {warning}")
    models = ModelServer(ServerPlan([*rewards.values()], options.get("device", "cpu")))
    return partial(score, data=data.prepared(rewards, models), models=models)


def plain(value: Any) -> Any:
    """Data sets hand over numpy's and torch's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def sendable(text: Any) -> str:
    """Half a surrogate pair cannot be sent as JSON."""
    if not isinstance(text, str):
        raise RequestError(f"A completion must be text, not {text!r:.80}.")
    return text.encode(errors="replace").decode()


def _column(name: str, values: Any, count: int | None = None) -> list[Any]:
    is_a_list = isinstance(values := plain(values), Iterable) and not isinstance(values, str | bytes | Mapping)
    if not is_a_list or len(values := list(values)) != (len(values) if count is None else count):
        found = f"and has {len(values):,} for {count:,} captions" if is_a_list else f"not {values!r:.80}"
        raise RequestError(f"{name} must be a list with an entry for each caption, {found}.")
    return values


def _identity(image: Any) -> Any:
    """PIL images cannot be hashed."""
    return image if isinstance(image, Hashable) else id(image)
