"""Finds the objects that a text names, by the rules of CHAIR (Rohrbach et al., 2018) and a user's synonym file."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from capcritic.common.errors import DataError
from capcritic.common.readers.lines import read_text
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS

Phrase = tuple[str, ...]
"""The singular, lower-case words of one name."""

_MAX_SYNONYM_FILE_BYTES = 16 * 2**20
_WORD = re.compile(r"[^\W_]+")
_NAME_SEPARATOR = re.compile(r"[,;\t]")
_SPACE_IN_A_NAME = re.compile(r"[ \t\n_-]+")

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()
# CHAIR reads each of these pairs as one of its words alone. A "baby elephant" then names no person.
_PAIRS_READ_AS_ONE_WORD = {
    **{(age, animal): animal for age in ("baby", "adult") for animal in _ANIMALS},
    ("passenger", "jet"): "jet",
    ("passenger", "train"): "train",
    ("bow", "tie"): "tie",
    ("toilet", "seat"): "toilet",
}
_IRREGULAR_PLURALS = {"people": "person", "children": "child", "mice": "mouse", "geese": "goose", "oxen": "ox"}
# A plural ending, and an ending that its singular may have. Which one is right is settled by the synonym file.
_PLURAL_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"))


class Mention(NamedTuple):
    """A place where a text names an object."""

    object_class: str
    start: int
    end: int


class ObjectNames:
    """The names of each class of objects, from a file with one class a line: its name, and then its synonyms."""

    def __init__(self, path: Path) -> None:
        lines = list(_read_synonym_lines(path))
        self._path = path
        self._known_words = {word for pair in _PAIRS_READ_AS_ONE_WORD for word in pair}
        for names in lines:
            self._known_words.update(_WORD.findall(" ".join(names)))

        self.class_by_phrase: dict[Phrase, str] = {}
        for names in lines:
            for name in names:
                self.class_by_phrase[self._phrase(name)] = names[0]
        # A class's own name is never a synonym of another class.
        self.class_by_phrase |= {self._phrase(names[0]): names[0] for names in lines}
        self._max_phrase_words = max(2, *map(len, self.class_by_phrase))

    def find_mentions(self, text: str) -> list[Mention]:
        """Returns every mention of an object in the text, repeats included. The longest name at a place wins."""
        matches = list(_WORD.finditer(text))
        words = [self._singular(match[0].lower()) for match in matches]
        has_toilet = "toilet" in words

        mentions = []
        position = 0
        while position < len(words):
            length, object_class = self._longest_name_at(position, words, matches, text)
            is_toilets_seat = has_toilet and length == 1 and words[position] == "seat"
            if object_class and not is_toilets_seat:
                mentions.append(Mention(object_class, matches[position].start(), matches[position + length - 1].end()))
            position += length
        return mentions

    def classes_of_labels(self, labels: Iterable[str]) -> frozenset[str]:
        """Returns the classes that people's labels stand for. Raises `DataError` if the file lacks one of them."""
        classes = set()
        for label in labels:
            object_class = self.class_by_phrase.get(self._phrase(label))
            if object_class is None:
                raise DataError(f"The object {label!r:.80} is not in {self._path}. Add a line for it there.")
            classes.add(object_class)
        return frozenset(classes)

    def _longest_name_at(
        self, position: int, words: list[str], matches: list[re.Match[str]], text: str
    ) -> tuple[int, str | None]:
        """Returns the number of words of the name that starts here, and its class. Any other word gives (1, None)."""
        if words[position] not in self._known_words:
            return 1, None

        for length in range(min(self._max_phrase_words, len(words) - position), 0, -1):
            phrase = tuple(words[position : position + length])
            if phrase not in self.class_by_phrase and phrase not in _PAIRS_READ_AS_ONE_WORD:
                continue
            # "It is hot. Dogs run" has no hot dog.
            gaps = [text[matches[i].end() : matches[i + 1].start()] for i in range(position, position + length - 1)]
            if not all(_SPACE_IN_A_NAME.fullmatch(gap) for gap in gaps):
                continue
            if phrase not in self.class_by_phrase:
                phrase = (_PAIRS_READ_AS_ONE_WORD[phrase[0], phrase[1]],)
            return length, self.class_by_phrase.get(phrase)
        return 1, None

    def _phrase(self, name: str) -> Phrase:
        return tuple(self._singular(word) for word in _WORD.findall(name.lower()))

    def _singular(self, word: str) -> str:
        """Returns the singular of a word, if the synonym file has that singular. Any other word is unchanged."""
        if word in _IRREGULAR_PLURALS and _IRREGULAR_PLURALS[word] in self._known_words:
            return _IRREGULAR_PLURALS[word]
        for plural_ending, singular_ending in _PLURAL_ENDINGS:
            if not word.endswith(plural_ending):
                continue
            singular = word.removesuffix(plural_ending) + singular_ending
            # Only some words add "es", so "cares" is not the plural of "car", nor "skies" that of "ski".
            if plural_ending == "es" and not singular.endswith(("s", "x", "z", "ch", "sh", "o")):
                continue
            if singular in self._known_words:
                return singular
        return word


def _read_synonym_lines(path: Path) -> Iterator[list[str]]:
    """Yields the lower-case names of each line. They may be separated by commas, semicolons or tabs."""
    if path.is_file() and path.stat().st_size > _MAX_SYNONYM_FILE_BYTES:
        raise DataError(f"{path} is larger than the limit of {_MAX_SYNONYM_FILE_BYTES >> 20} MiB for synonyms.")
    text = read_text(path, DEFAULT_READ_OPTIONS)
    if not _WORD.search(text) or text.lstrip().startswith(("{", "[")):
        raise DataError(f"{path} must have a line for each class of objects, such as: dog, puppy, poodle")

    for line in text.lower().splitlines():
        names = [" ".join(cell.strip(" \"'").split()) for cell in _NAME_SEPARATOR.split(line) if _WORD.search(cell)]
        if names and not line.lstrip().startswith("#"):
            yield names
