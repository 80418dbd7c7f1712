import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.sentences import MAX_SENTENCE_WORDS, count_repetitions, split_sentences


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog , running . It is wet!", ["a dog, running", "it is wet"]),
        ("A St. Bernard by a t.v. at 3.5 m.", ["a st. bernard by a t.v. at 3.5 m"]),
        ('It says "STOP." A car waits', ['it says "stop', "a car waits"]),
        ("A title\n- one thing\n- it\u2019s blue", ["a title", "one thing", "it's blue"]),
        ("一只狗。猫", ["一只狗", "猫"]),
        ("Cafe\u0301 " + "-" * 5000 + " open", ["caf\xe9 ---open"]),
        ("... !", []),
    ],
)
def test_sentences(text, expected):
    assert [sentence.text for sentence in split_sentences(text)] == expected


@given(st.lists(st.sampled_from(["dog", "Ünï", "狗", " ", ". ", "\n", "3.5", "x" * 90, "-", "a b " * 40])).map("".join))
def test_every_letter_is_read_once_in_sentences_of_bounded_length(text):
    sentences = split_sentences(text)
    read = "".join(text[start:end] for sentence in sentences for start, end in sentence.spans)
    assert [*filter(str.isalnum, read)] == [*filter(str.isalnum, text)]
    assert all(0 < len(sentence.words) == len(sentence.spans) <= MAX_SENTENCE_WORDS for sentence in sentences)


@pytest.mark.parametrize(
    ("caption", "reference", "repeats"),
    [
        ("a dog and a cat", "", 0),
        ("a dog dog dog", "", 2),
        ("a dog runs. A dog runs.", "", 2),
        ("The top of the box is red, and so is the lid. Half of the jar is empty.", "", 0),
        ("a man helps a man up", "", 1),
        ("a man helps a man up", "a man beside a man", 0),
    ],
)
def test_repeats(caption, reference, repeats):
    assert count_repetitions(split_sentences(caption), [split_sentences(reference)]) == repeats
