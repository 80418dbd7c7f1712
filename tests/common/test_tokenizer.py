import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.tokenizer import TOKENIZERS, join_tokens, spaced_tokens, tokenize, unsuitable_tokenizer_warning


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


@pytest.mark.parametrize(
    ("text", "tokens", "written"),
    [
        ("Ein GROẞER Hund, im Cafe\u0301!", "ein großer hund im café", "ein großer hund im café"),
        ("一只狗\uff0c在3.5米的T恤上。", "一 只 狗 在 3.5 米 的 t 恤 上", "一只狗在3.5米的t恤上"),
        ("犬がボールを追う", "犬 が ボ ー ル を 追 う", "犬がボールを追う"),
        ("สุนัขวิ่ง", "สุ นั ข วิ่ ง", "สุนัขวิ่ง"),
        ("ನಾಯಿ ಓಡುತ್ತಿದೆ. 개가 뛴다", "ನಾಯಿ ಓಡುತ್ತಿದೆ 개가 뛴다", "ನಾಯಿ ಓಡುತ್ತಿದೆ 개가 뛴다"),
        ("l\u2019eau à 5 €", "l'eau à 5 €", "l'eau à 5 €"),
    ],
)
def test_unicode_tokens(text, tokens, written):
    assert tokenize(text, "unicode") == tokens.split()
    assert join_tokens(tokens.split(), "unicode") == written


@given(st.text() | st.text("a犬ーสุ1 -'.\n"))
def test_unicode_tokens_survive_being_written_out(text):
    tokens = tokenize(text, "unicode")
    assert tokenize(join_tokens(tokens, "unicode"), "unicode") == tokens


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.text())
def test_no_tokenizer_gives_a_line_break_or_an_empty_token(name, text):
    spaced = spaced_tokens(text, name)
    assert "\n" not in spaced
    assert tokenize(text, name) == [token for token in spaced.split(" ") if token]


@pytest.mark.parametrize(
    ("caption", "tokenizer", "warned"),
    [
        ("一只狗在草地上跑", "ptb", True),
        ("สุนัขสีน้ำตาลกำลังวิ่งอยู่ บนหญ้า", "whitespace", True),
        ("犬がボールを追いかけている。", "simple", True),
        ("ನಾಯಿ ಓಡುತ್ತಿದೆ", "ptb", True),
        ("一只 狗 在 草地 上 跑", "whitespace", False),
        ("一只狗在草地上跑", "unicode", False),
        ("Ein Hund läuft ❤️ 😀", "ptb", False),
        ("A sign that says 東京", "ptb", False),
    ],
)
def test_text_that_cannot_be_split_is_noticed(caption, tokenizer, warned):
    assert (
        "Use the unicode tokenizer: HOW" in (unsuitable_tokenizer_warning([caption], tokenizer, "HOW") or "")
    ) == warned
