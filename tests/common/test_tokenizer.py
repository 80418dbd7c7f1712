import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.tokenizer import spaced_tokens, tokenize


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A man's T-shirt, 3.5 in.", "a man 's t-shirt 3.5 in"),
        ("A man 's dog  doesn\u2019t run .", "a man 's dog doesn't run"),
        ('"Stop" -- (now)!\r\nplease', "stop now please"),
        ("Cafe\u0301 in ZÜRICH", "café in zürich"),
        ("कुत्ता दौड़ता है।", "कुत्ता दौड़ता है"),
        ("<end> ... \ud800", "end"),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


@given(st.text() | st.text("as1 -'.,\n"))
def test_a_captioners_output_is_read_back_as_the_same_tokens(text):
    tokens = tokenize(text)
    assert tokenize(" ".join(tokens)) == tokens
    assert [token for token in spaced_tokens(text).split(" ") if token] == tokens
