"""Seeded property tests of `Vocabulary.offsets`, on token sequences that sampling can give and encoding never would."""

import random

import pytest
import transformers
from tiny_chat import save_chat_model
from tokenizers import ByteLevelBPETokenizer, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from capcritic.common.tokenizer import TOKENIZERS
from capcritic.learner.policies.pretrained.chat_storage import load_chat
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary, special_token_ids
from capcritic.learner.policies.vocabulary import END, UNKNOWN, Vocabulary
from capcritic.learner.settings import ModelSettings

CAPTIONS = [
    "A dog's t-shirt costs $3.50, and a cat isn't in it.",
    "a aa aaa a  banana\nand an ant",
    "一只狗在草地上跑 2 次\u3000with a ball",
    "犬がボールを追いかけている。",
    "สุนัขวิ่งบนหญ้า",
    "Un café près de l'hôtel\u00a0🐕 🙂",
    "كلب يركض собака бежит",
]
SEEDS = range(200)
BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


def random_tokens(vocabulary, seed):
    """Returns runs of real captions' tokens, mixed with any tokens at all, and then padded as a batch's row is."""
    rng = random.Random(seed)
    tokens = []
    for _ in range(rng.randrange(6)):
        caption = vocabulary.encode(rng.choice(CAPTIONS))[:-1]
        start = rng.randrange(len(caption) + 1)
        tokens += caption[start : start + rng.randrange(12)]
        tokens += rng.choices(range(len(vocabulary)), k=rng.randrange(3))
    return [token for token in tokens if token != END] + [END] * rng.randrange(3)


def token_texts(vocabulary, tokens):
    """Returns `text[start:end]` for each token, after checking the properties that hold for every vocabulary."""
    text = vocabulary.decode(tokens)
    spans = vocabulary.offsets(tokens)
    assert len(spans) == len(tokens)

    covered = set()
    for token, (start, end) in zip(tokens, spans, strict=True):
        assert 0 <= start <= end <= len(text)
        assert text[start:end] == text[start:end].strip()
        if token == END:
            assert start == end == len(text)
        covered.update(range(start, end))
    assert all(character.isspace() or position in covered for position, character in enumerate(text))

    ends = [end for _, end in spans]
    starts = [start for start, end in spans if start < end]
    assert ends == sorted(ends)
    assert starts == sorted(starts)
    return [text[start:end] for start, end in spans]


def wrap(hf_tokenizer, end_id):
    return SubwordVocabulary(hf_tokenizer, len(hf_tokenizer), end_id, end_id, prompt="", tokenizer="unicode")


def byte_level_vocabulary():
    """Returns a vocabulary like GPT-2's. It has few merges, so many tokens hold parts of one or two characters."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(CAPTIONS * 2, vocab_size=330, show_progress=False)
    hf_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    return wrap(hf_tokenizer, hf_tokenizer.eos_token_id)


def byte_fallback_vocabulary():
    """Returns a vocabulary like Llama's and Gemma's, which spells an unknown character in byte tokens."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", "a", "n", "an", "d", "o", "g", "狗"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", "a"), ("a", "n")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    hf_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return wrap(hf_tokenizer, hf_tokenizer.eos_token_id)


@pytest.fixture(scope="module", params=["gpt2", "chat"])
def byte_level(request, tmp_path_factory):
    if request.param == "gpt2":
        return byte_level_vocabulary()
    folder = str(save_chat_model(tmp_path_factory.mktemp("chat"), "smolvlm"))
    return load_chat(folder, ModelSettings(pretrained=folder, prompt="a big dog")).captioner.vocabulary


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_words_span_is_that_word(tokenizer):
    vocabulary = Vocabulary.from_captions(CAPTIONS, min_count=1, tokenizer=tokenizer)
    words = {UNKNOWN: "<unk>", END: ""} | dict(enumerate(vocabulary.words, start=2))
    for seed in SEEDS:
        tokens = random_tokens(vocabulary, seed)
        assert token_texts(vocabulary, tokens) == [words[token] for token in tokens]


def test_scripts_without_spaces_have_adjacent_spans():
    vocabulary = Vocabulary.from_captions(["狗 dog 跑"], min_count=1, tokenizer="unicode")
    tokens = vocabulary.encode("狗狗 dog dog 跑")
    assert vocabulary.decode(tokens) == "狗狗dog dog跑"
    assert vocabulary.offsets(tokens) == [(0, 1), (1, 2), (2, 5), (6, 9), (9, 10), (10, 10)]


@pytest.mark.parametrize("clean_up", [False, True])
def test_a_word_pieces_span_is_that_piece(clean_up):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = special + "a an and ant dog cat t s shirt is ##n ##a ##s 3 50 ' - . , $ 狗 草".split()
    ids = {piece: index for index, piece in enumerate(pieces)}
    hf_tokenizer = transformers.BertTokenizer(vocab=ids, clean_up_tokenization_spaces=clean_up)
    vocabulary = wrap(hf_tokenizer, hf_tokenizer.sep_token_id)
    for seed in SEEDS:
        tokens = vocabulary.encode("a")[:-1] + random_tokens(vocabulary, seed)  # A first piece would keep its ##.
        sampled = [pieces[vocabulary.swap_end(token)] for token in tokens]
        expected = ["" if piece in special else piece.removeprefix("##") for piece in sampled]
        assert token_texts(vocabulary, tokens) == expected


def test_a_byte_level_span_is_every_character_that_the_token_has_a_byte_of(byte_level):
    hf_tokenizer = byte_level.hf_tokenizer
    for seed in SEEDS:
        rng = random.Random(seed)
        caption = " ".join(rng.sample(CAPTIONS, 2))
        caption = " " + caption[rng.randrange(20) :]
        ids = hf_tokenizer(caption, add_special_tokens=False)["input_ids"]
        ids.insert(rng.randrange(len(ids)), hf_tokenizer.bos_token_id)

        character_of_byte = []
        for position, character in enumerate(caption):
            character_of_byte += [position] * len(character.encode())
        expected = []
        for model_id in ids:
            size = 0 if model_id == hf_tokenizer.bos_token_id else len(hf_tokenizer.convert_ids_to_tokens(model_id))
            positions = sorted(set(character_of_byte[:size]))
            del character_of_byte[:size]
            expected.append(" ".join("".join(caption[position] for position in positions).split()))

        assert token_texts(byte_level, [byte_level.swap_end(model_id) for model_id in ids]) == expected


def test_broken_bytes_do_not_move_the_spans_of_the_tokens_around_them(byte_level):
    hf_tokenizer = byte_level.hf_tokenizer
    special_ids = special_token_ids(hf_tokenizer)
    for seed in SEEDS:
        tokens = [token for token in random_tokens(byte_level, seed) if token < len(hf_tokenizer)]
        for token, text in zip(tokens, token_texts(byte_level, tokens), strict=True):
            model_id = byte_level.swap_end(token)
            if model_id in special_ids:
                assert text == ""
                continue
            token_bytes = bytes(BYTE_OF_SYMBOL[symbol] for symbol in hf_tokenizer.convert_ids_to_tokens(model_id))
            if token_bytes.isascii():
                assert text == " ".join(token_bytes.decode().split())


def test_byte_fallback_tokens_share_their_character():
    vocabulary = byte_fallback_vocabulary()
    expected = ["a", "", "狗", *"猫猫猫", *"草草草", "", "d", "o", "g", ""]
    assert token_texts(vocabulary, vocabulary.encode("a 狗猫草 dog")) == expected
    for seed in SEEDS:
        token_texts(vocabulary, random_tokens(vocabulary, seed))
