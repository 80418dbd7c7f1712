"""The inputs that a reward can ask for in its `needs`."""

from collections.abc import Iterable

NEEDS = ("references", "corpus", "photo", "image_vectors", "prompt")
COLUMN_PREFIX = "column:"
"""The start of a need that names a column of the data, as in `column:topic`."""
PROMPT = "prompt"
"""The name of the column that holds the prompt. The needs `prompt` and `column:prompt` therefore mean the same."""


def column_names_in_needs(needs: Iterable[str]) -> list[str]:
    """Returns the names of the columns that these needs ask for, each once."""
    names = [need.removeprefix(COLUMN_PREFIX) for need in needs if need == PROMPT or need.startswith(COLUMN_PREFIX)]
    return list(dict.fromkeys(names))
