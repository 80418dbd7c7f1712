"""Whether a model can read a language other than English, as far as its tokenizer shows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import transformers

from capcritic.embedder.pretrained import load_part, loading

# A vocabulary has whole tokens for the common words of the languages that it was made from, and for no others.
_ENGLISH_WORDS = "woman children standing kitchen building beautiful yellow mountain several behind"
_FOREIGN_WORDS = "zwischen Menschen während también personas después toujours pendant между человек"
_MOST_TOKENS_FOR_A_KNOWN_WORD = 1.2
_FEWEST_FOR_A_FOREIGN_WORD = 1.4  # DeBERTa-v3 takes 1.7, and multilingual ones 1.
_MOST_UNKNOWN = 0.1


def cannot_read(name: str, setting: str, foreign_texts: Sequence[str]) -> bool:
    """True for an English model, and for one whose tokenizer does not know these texts' letters."""
    tokenizer = _tokenizer_of(name, setting)
    knows_english = _tokens_for_a_word(tokenizer, _ENGLISH_WORDS) <= _MOST_TOKENS_FOR_A_KNOWN_WORD
    if knows_english and _tokens_for_a_word(tokenizer, _FOREIGN_WORDS) >= _FEWEST_FOR_A_FOREIGN_WORD:
        return True
    tokens = _tokens_of(tokenizer, " ".join(foreign_texts))
    return tokens.count(tokenizer.unk_token_id) > _MOST_UNKNOWN * len(tokens)


@lru_cache(8)
def _tokenizer_of(name: str, setting: str) -> Any:
    with loading(f"{setting} = '{name}'", "a model of text"):
        return load_part(transformers.AutoTokenizer, name)


def _tokens_for_a_word(tokenizer: Any, words: str) -> float:
    tokens = _tokens_of(tokenizer, words)
    return float("inf") if tokenizer.unk_token_id in tokens else len(tokens) / len(words.split())


def _tokens_of(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
