"""Guesses from a model's tokenizer whether the model can read a language other than English."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import transformers

from capcritic.embedder.pretrained import load_pretrained_component, loading_model

# A vocabulary has single tokens for the common words of the languages that it was trained on, and of no others.
_ENGLISH_WORDS = "woman children standing kitchen building beautiful yellow mountain several behind"
_FOREIGN_WORDS = "zwischen Menschen während también personas después toujours pendant между человек"
_MAX_TOKENS_PER_KNOWN_WORD = 1.2
# For the foreign words, DeBERTa-v3 needs 1.7 tokens a word, and multilingual tokenizers need 1.
_MIN_TOKENS_PER_UNKNOWN_WORD = 1.4
_MAX_UNKNOWN_TOKEN_FRACTION = 0.1


def cannot_read_language(name: str, setting: str, foreign_texts: Sequence[str]) -> bool:
    """Returns True if the model `name` is English-only, or if its tokenizer lacks the letters of `foreign_texts`.

    `setting` is the setting that names the model, for error messages.
    """
    tokenizer = _load_tokenizer(name, setting)
    knows_english = _tokens_per_word(tokenizer, _ENGLISH_WORDS) <= _MAX_TOKENS_PER_KNOWN_WORD
    if knows_english and _tokens_per_word(tokenizer, _FOREIGN_WORDS) >= _MIN_TOKENS_PER_UNKNOWN_WORD:
        return True

    token_ids = _tokenize(tokenizer, " ".join(foreign_texts))
    return token_ids.count(tokenizer.unk_token_id) > _MAX_UNKNOWN_TOKEN_FRACTION * len(token_ids)


@lru_cache(8)
def _load_tokenizer(name: str, setting: str) -> Any:
    with loading_model(f"{setting} = '{name}'", "a model of text"):
        return load_pretrained_component(transformers.AutoTokenizer, name)


def _tokens_per_word(tokenizer: Any, text: str) -> float:
    """Returns the mean number of tokens in a word of the text, or infinity if any token is the unknown token."""
    token_ids = _tokenize(tokenizer, text)
    if tokenizer.unk_token_id in token_ids:
        return math.inf
    return len(token_ids) / len(text.split())


def _tokenize(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
