import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import java_tokens, needs_java
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
from vlm_text import vlm_captions

from capcritic.common.readers import read_references
from capcritic.common.tokenizer import ptb, ptb_words
from capcritic.common.tokenizer.ptb import spaced_tokens

PIECES = [
    *"a b A x n N t s d o O l y é 1 12 123 1234 dog The It Mr etc No U.S n't 's 're can not gon na www com jpg".split(),
    *'Inc co pro anti em til is Ltd pty fig &amp; &apos; &quot; &nbsp; &lt; &eacute; -- <a q. b="c"'.split(),
    *"...,,''\u2019\u2018\u201c\u201d\"`--_/\\:;!?()[]{}<>&#@$%*+=^~|…—\u2011°²½€£😀\u0301\xad\xa0\t\u0663",
    *" " * 14,
]


def differences(captions):
    both = zip(captions, ptb.tokenize_batch(captions), java_tokens(captions), strict=True)
    return [(text, java) for text, ours, java in both if ours != java]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A man's T-shirt (red), 3.5 in.", "a man 's t-shirt -lrb- red -rrb- 3.5 in"),
        ("He cannot, won't pay £5 on Main St.", "he can not wo n't pay # 5 on main st."),
        ("**3 1/2** cups 😀!!", "** 3\xa01/2 ** cups !!"),
        ("...", ""),
    ],
)
def test_tokens(text, tokens):
    assert spaced_tokens(text) == tokens


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x0b", "\x0c", "\u2028", "\u2029"])
def test_a_line_break_is_a_space(line_break):
    assert spaced_tokens(f"A dog{line_break}runs. No.{line_break}5{line_break}") == "a dog runs no. 5"


@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_the_short_cuts_change_nothing(text):
    assert spaced_tokens(text) == " ".join(ptb._scan(text))


@given(
    st.lists(st.lists(st.sampled_from([*PIECES[:40], *" ,.\n\t\u212a", "Cannot", *" " * 30]), max_size=8).map("".join))
)
def test_captions_together_get_the_tokens_that_they_get_alone(texts):
    assert ptb.tokenize_batch(texts) == [*map(spaced_tokens, texts)]


def test_long_captions_are_cut_only_where_no_rule_looks_across():
    words = [*PIECES, *ptb_words.TITLES, *ptb_words.NUMBER_ABBREVIATIONS, "собака", "字Mr", "He", "However"]
    separators = [" ", " ", " ", ". ", ". ", ". ", ".  ", ".\n\n", " . ", ".\t", ""]
    rng = random.Random(0)
    texts = ["".join(rng.choice(words) + rng.choice(separators) for _ in range(6)) for _ in range(3000)]
    assert ptb.tokenize_batch(texts) == [*map(spaced_tokens, texts)]
    assert ptb._split_at_plain_full_stops("A dog runs. Mr. Li sits.\nOk") == ["A dog runs.", "Mr. Li sits.", "Ok"]


def test_remembered_words_are_bounded():
    cache = ptb._ChunkCache()
    cache.MAX_ENTRIES = 10
    assert [cache[f"W{number}"] for number in range(25)] == [f"w{number}" for number in range(25)]
    assert cache["a" * 100] == "a" * 100
    assert len(cache) == 5


@needs_java
def test_equals_java_on_text_as_models_write_it():
    assert differences(vlm_captions(3000)) == []


@needs_java
def test_equals_java_on_random_strings():
    rng = random.Random(0)
    assert differences(["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(20_000)]) == []


@needs_java
def test_equals_java_on_every_special_word_and_character():
    lists = (
        ptb_words.TITLES,
        ptb_words.SENTENCE_FINAL_ABBREVIATIONS,
        ptb_words.NUMBER_ABBREVIATIONS,
        ptb_words.FUSED_WORDS,
    )
    words = [word for each in lists for word in each if word.isalpha()] + "mass wash figs mfg pty ph.d".split()
    texts = [
        f"{case(word)}.{after}" for word in words for case in (str, str.title, str.upper) for after in ("", " 5", "x y")
    ]
    characters = [chr(code) for code in range(0x10000) if not 0xD800 <= code < 0xE000]
    characters = [each for each in characters if each not in "\n\r\x0b\x0c\x85\u2028\u2029"]
    # The large blocks of ideographs and syllables are sampled.
    texts += [f"x{each}x 1{each}1 x" for each in characters if not "\u3410" < each < "\ud700" or ord(each) % 16 == 0]
    assert differences(texts) == []


@needs_java
def test_equals_java_on_real_captions(flickr8k, coco):
    captions = {(source, row.image_id): row.captions for source in (flickr8k, coco) for row in read_references(source)}
    assert sum(map(len, captions.values())) == 40_460 + len(json.loads(coco.read_bytes())["annotations"])
    java = PTBTokenizer().tokenize({key: [{"caption": text} for text in texts] for key, texts in captions.items()})
    same = [
        spaced_tokens(text) == tokens for key in java for text, tokens in zip(captions[key], java[key], strict=True)
    ]
    assert sum(same) / len(same) >= 0.9999
