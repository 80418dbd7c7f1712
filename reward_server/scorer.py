"""`capcritic.Scorer`: rewards for a training loop of one's own."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from math import inf
from typing import Any, Self, TypedDict, Unpack

from capcritic.common.batching import in_a_thread
from capcritic.common.errors import DataError, RequestError, RewardError, SettingError, suggest
from capcritic.common.explanations import Explanation
from capcritic.common.messages import AnswerItem, Baseline, CaptionSpans, ScoreItem, ScoreRequest, checked
from capcritic.common.photos import Photo
from capcritic.common.readers import Captions
from capcritic.common.readers.cells import references_in, text_of_message
from capcritic.common.readers.collated import require_by_image
from capcritic.common.readers.joined_references import require_separate
from capcritic.common.readers.keys import checked_id
from capcritic.common.readers.options import Reading, ReadingKeywords
from capcritic.common.readers.prose import ends_a_sentence
from capcritic.reward_server.backends.remote import is_a_url
from capcritic.reward_server.backends.scorer_sources import LOCAL_OPTIONS, LocalSource, RemoteSource
from capcritic.reward_server.http.bodies import LimitedRequest
from capcritic.reward_server.rewards import registry
from capcritic.reward_server.rewards.default import FOR_PHOTOS_ALONE, LONG, SHORT, announce, default_reward
from capcritic.reward_server.rewards.needs import PROMPT, columns_among
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import OPTIONS, Weights, name_of
from capcritic.reward_server.sets.reading import photo_of

_OF_A_REQUEST = {"end_token", "extract", "filler_penalty", "reference_set", *OPTIONS}
_OF_READING = ReadingKeywords.__optional_keys__
_PER_CAPTION = ("image_ids", "references", "images", "ended", "baseline_captions", "baseline_ended")


class Columns(TypedDict, total=False):
    """What is known of the captions. Each list has an entry for each caption."""

    image_ids: Iterable[Any] | None
    references: Iterable[Any] | None
    images: Iterable[Any] | None
    """Paths, files' bytes or PIL images."""
    prompts: Iterable[str] | None
    """The prompt that each caption answers, for the rewards that ask for it."""
    columns: Mapping[str, Iterable[Any]] | None
    """Further columns of the data by name, for the rewards that ask for them. Those that none asks for are ignored."""
    ended: Iterable[Any] | None
    """False for a caption that was cut off. Given these, the end of a caption is scored as a word."""
    baseline: Baseline | None
    """`leave-one-out` or `group`, among the captions of each image."""
    baseline_captions: Iterable[str] | None
    """In place of that, the caption whose reward is subtracted, such as the image's greedy one."""
    baseline_ended: Iterable[Any] | None
    """As `ended`, for the baseline captions."""


@dataclass(frozen=True)
class ScoreDetails:
    """Each list has a number for each caption."""

    rewards: list[float]
    components: dict[str, list[float]]
    """Each reward before it is weighted, and its parts, such as `critic.coverage`."""
    baselines: list[float] | None
    advantages: list[float] | None
    explanations: list[Explanation] | None = None
    spans: list[CaptionSpans] | None = None
    """The credit for stretches of each caption, if any of the rewards gives it."""


@dataclass(frozen=True)
class Label:
    """What a caption is scored against: an image in the set, or its own references or photo."""

    image_id: str = ""
    references: tuple[str, ...] | None = None
    photo: Photo | None = None

    @classmethod
    def of(cls, image_id: Any, references: Any, reading: Reading, photo: Photo | None = None) -> Self | None:
        """None if it has none of these, as a row of another task has."""
        try:
            known_as = checked_id(plain(image_id))
            texts = [text for text in references_in(plain(references), reading.reference_separator) if text.strip()]
        except DataError as error:
            raise RequestError(f"In a label, {error}") from None
        if not texts and known_as is None and photo is None:
            return None
        return cls("" if known_as is None else str(known_as), tuple(texts) or None, photo)

    def item(self, **fields: Any) -> ScoreItem:
        references = self.references and list(self.references)
        return checked(ScoreItem, image_id=self.image_id, references=references, image=self.photo, **fields)


class Scorer:
    """Scores captions with a weighted sum of rewards. It can be pickled, and threads may share one.

    `references` are as `capcritic.evaluate` takes them; or a service's URL; or None, where each call brings what the
    rewards need. The default reward is CIDEr-D, or `critic` for long references. docs/python.md has the options.
    """

    def __init__(self, references: Captions | None = None, rewards: Weights | None = None, **options: Any) -> None:
        known = {"wait", *_OF_A_REQUEST, *_OF_READING, *LOCAL_OPTIONS}
        if unknown := sorted(name for name in options.keys() - known if not is_own(name)):
            raise SettingError(f"There is no option '{unknown[0]}'. {suggest(unknown[0], known)}")
        options = {name: value for name, value in options.items() if value is not None}
        self.reading = Reading.of(**{name: options[name] for name in _OF_READING & options.keys()})
        given = None if rewards is None else registry.weights_of(rewards)
        fields = {key: options[key] for key in _OF_A_REQUEST & options.keys()}
        fields |= {} if given is None else {"rewards": {name_of(each): weight for each, weight in given.items()}}
        self._request, self._has_scored = checked(LimitedRequest, items=[], **fields), False
        self._named = None if given is None else self._request.rewards
        self._backend = (RemoteSource if is_a_url(references) else LocalSource)(
            references, given, options, self.reading
        )

    @property
    def weights(self) -> dict[str, float]:
        """By reward. Where none was named, a service is asked for its default."""
        return self._named or {self._backend.default_reward or LONG: 1.0}

    @property
    def looks_at_photos(self) -> bool:
        return "photo" in self._needs

    @property
    def needed_columns(self) -> list[str]:
        """The columns of the data that the rewards ask for. The prompt is the column `prompt`."""
        return columns_among(self._needs)

    @cached_property
    def _needs(self) -> list[str]:
        needs: list[str] = []
        for name in self.weights:
            needs.extend(self._backend.needs_of(name))
        return needs

    def score(self, captions: Iterable[str], **columns: Unpack[Columns]) -> list[float]:
        """One number for each caption."""
        return self.details(captions, **columns).rewards

    def details(self, captions: Iterable[str], **columns: Unpack[Columns]) -> ScoreDetails:
        """With each reward's part, and given a baseline, the advantages."""
        return self._planned(captions, columns)()

    def submit(self, captions: Iterable[str], **columns: Unpack[Columns]) -> Future[ScoreDetails]:
        """`details`, without waiting. The arguments are read before this returns."""
        return in_a_thread(self._planned(captions, columns))

    def explain(self, captions: Iterable[str], **columns: Unpack[Columns]) -> list[Explanation]:
        """For each caption, the words and sentences that lack support, and what it left out."""
        return self._planned(captions, columns, explain=True)().explanations or []

    def answer(self, items: list[ScoreItem], **fields: Any) -> list[AnswerItem]:
        """`fields` are those of the request that this call sets."""
        if items and not self._has_scored:  # Only at the start, so that one odd row does not stop a run under way.
            self._look_over([*{tuple(item.references) for item in items if item.references}])
        fields |= {name: getattr(self._request, name) for name in self._request.model_fields_set}
        answer = self._backend.answer(checked(ScoreRequest, **fields | {"items": items, "rewards": self.weights}))
        self._has_scored = self._has_scored or bool(items)
        return answer.items

    def _look_over(self, references: list[tuple[str, ...]]) -> None:
        if self.reading.reference_separator is None:
            require_separate(references, "The data set")
        if not (self._named or self._backend.default_reward or default_reward(references) == LONG):
            raise SettingError(
                f"With no set of references, the default is {LONG}, and only where they are long. Give all your "
                f'references at the start, for {SHORT}. Or name rewards, such as "{LONG}" or "{FOR_PHOTOS_ALONE}".'
            )
        if not self._named:
            announce(*self.weights)

    def _planned(
        self, captions: Iterable[str], columns: Mapping[str, Any], explain: bool = False
    ) -> Callable[[], ScoreDetails]:
        if unknown := sorted(columns.keys() - Columns.__optional_keys__):
            raise SettingError(f"There is no argument '{unknown[0]}'. {suggest(unknown[0], Columns.__optional_keys__)}")
        texts = column_of("captions", captions)
        if columns.get("references") is not None:
            columns = {**columns, "references": references_column(columns["references"], len(texts))}
        given = {key: column_of(key, columns[key], len(texts)) for key in _PER_CAPTION if columns.get(key) is not None}
        if "baseline_ended" in given and not {"ended", "baseline_captions"} <= given.keys():
            raise RequestError("baseline_ended goes with ended and baseline_captions. Give those too.")
        if {"ended", "baseline_captions"} <= given.keys() and "baseline_ended" not in given:
            given["baseline_ended"] = _likely_endings(given["baseline_captions"], texts, given["ended"])
        baseline: Any = columns.get("baseline") or ("greedy" if "baseline_captions" in given else None)
        ids, references, images, ended, baselines, baselines_ended = (
            given.get(key, [None] * len(texts)) for key in _PER_CAPTION
        )
        # The same path or object stands beside each of an image's captions, and is read once.
        photos = {_identity(image): image for image in images if image is not None}
        photos = {key: photo_of(image, keep_bytes=True) for key, image in photos.items()}
        data_columns = self._data_columns(columns.get("prompts"), columns.get("columns"), len(texts))
        groups: dict[tuple[Label, Any, Any], list[int]] = {}
        for row in range(len(texts)):
            label = Label.of(ids[row], references[row], self.reading, photos.get(_identity(images[row]))) or Label()
            groups.setdefault((label, baselines[row], plain(baselines_ended[row])), []).append(row)
        if baseline and (Label(), None, None) in groups:
            raise RequestError("A baseline compares the captions of one image, so say which: give image_ids.")
        items = [
            label.item(
                captions=[sendable(texts[row]) for row in rows],
                ended=[plain(ended[row]) for row in rows] if "ended" in given else None,
                baseline_caption=baseline_caption and sendable(baseline_caption),
                baseline_ended=True if baseline_ended is None else baseline_ended,
                columns=_at_rows(data_columns, rows),
            )
            for (label, baseline_caption, baseline_ended), rows in groups.items()
        ]
        order = [row for rows in groups.values() for row in rows]
        return partial(self._scores, items, order, baseline=baseline, end_token="ended" in given, explain=explain)

    def _data_columns(self, prompts: Any, columns: Any, caption_count: int) -> dict[str, list[Any]]:
        """Returns the columns of a call that the rewards ask for, with the prompts among them."""
        if prompts is None and columns is None:
            return {}
        if columns is not None and not hasattr(columns, "keys"):
            raise RequestError(f"columns must be a dict with a list for each column, not {columns!r:.80}.")
        data_columns = {}
        for name in self.needed_columns:
            if name == PROMPT and prompts is not None:
                data_columns[name] = [text_of_prompt(prompt) for prompt in column_of("prompts", prompts, caption_count)]
            elif columns is not None and name in columns:
                values = column_of(f"columns[{name!r}]", columns[name], caption_count)
                data_columns[name] = [plain(value) for value in values]
        return data_columns

    def _scores(self, items: list[ScoreItem], order: list[int], **fields: Any) -> ScoreDetails:
        answers = self.answer(items, **fields)

        def in_order(by_item: Iterable[Sequence[Any] | None]) -> list[Any]:
            return [value for _, value in sorted(zip(order, chain(*filter(None, by_item)), strict=True))]

        names = answers[0].components if answers else self.weights
        if any(answer.components.keys() != names.keys() for answer in answers):
            raise RewardError(
                "A reward gave other parts for some captions than for others. It must always give the same."
            )
        return ScoreDetails(
            in_order(each.rewards for each in answers),
            {name: in_order(each.components[name] for each in answers) for name in names},
            in_order(each.baselines for each in answers) if fields["baseline"] else None,
            in_order(each.advantages for each in answers) if fields["baseline"] else None,
            in_order(each.explanations for each in answers) if fields["explain"] else None,
            in_order(each.spans for each in answers) if answers and all(each.spans for each in answers) else None,
        )


def _at_rows(columns: Mapping[str, list[Any]], rows: list[int]) -> dict[str, list[Any]] | None:
    selected = {}
    for name, values in columns.items():
        selected[name] = [values[row] for row in rows]
    return selected or None


def text_of_prompt(prompt: Any) -> str:
    """Returns a prompt as text. Of a conversation, that is the user's last message."""
    if isinstance(prompt, str):
        return sendable(prompt)
    messages = plain(prompt)
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise RequestError(f"A prompt must be text or a list of messages, not {prompt!r:.80}.")
    user_messages = [message for message in messages if message.get("role") == "user"]
    return sendable(text_of_message(user_messages[-1])) if user_messages else ""


def plain(value: Any) -> Any:
    """Data sets hand over numpy's and torch's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def sendable(text: Any) -> str:
    """Half a surrogate pair cannot be sent as JSON."""
    if not isinstance(text, str):
        raise RequestError(f"A completion must be text, not {text!r:.80}.")
    return text.encode(errors="replace").decode()


def column_of(name: str, values: Any, count: int | None = None) -> list[Any]:
    is_a_list = isinstance(values := plain(values), Iterable) and not isinstance(values, str | bytes | Mapping)
    if not is_a_list or len(values := list(values)) != (len(values) if count is None else count):
        found = f"and has {len(values):,} for {count:,} captions" if is_a_list else f"not {values!r:.80}"
        raise RequestError(f"{name} must be a list with an entry for each caption, {found}.")
    return values


def references_column(values: Any, count: int) -> list[Any]:
    """Each caption's references, refused if they are grouped by their number and not by their image."""
    references = column_of("references", values)
    try:
        require_by_image(references, count)
    except DataError as error:
        raise RequestError(str(error)) from None
    return column_of("references", references, count)


def _likely_endings(baselines: list[Any], captions: list[Any], ended: list[Any]) -> list[bool]:
    """Whether each baseline caption ended, where the caller says so only of the samples.

    One that equals a sample ended if that did. Another was cut off if it stops in mid-sentence, at a length at which
    a sample was. A wrong guess adds variance and no bias, since a baseline only shifts an image's advantages.
    """
    endings = {sendable(caption): bool(plain(flag)) for caption, flag in zip(captions, ended, strict=True)}
    shortest_cut_off = min((len(caption.split()) for caption, flag in endings.items() if not flag), default=inf)
    for baseline in {sendable(text) for text in baselines if text is not None} - endings.keys():
        endings[baseline] = len(baseline.split()) < shortest_cut_off or ends_a_sentence(baseline)
    return [endings.get(baseline, True) for baseline in baselines]


def _identity(image: Any) -> Any:
    """PIL images cannot be hashed."""
    return image if isinstance(image, Hashable) else id(image)
