"""The local judge, which reads a photo once, against plain transformers asking one question at a time."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_chat import CHAT_FAMILIES, plain_chat_model, plain_inputs, save_chat_model
from tiny_gguf import save_text_judge

from capcritic.common.errors import RequestError, SettingError
from capcritic.common.photos import Photo
from capcritic.embedder.questions.local import ChatJudge
from capcritic.embedder.questions.question import Question

ANSWERS = ("dog", "cat", "red")
TEXTS = [" a dog", " a red dog runs in the snow with a cat and a dog and a ball", " a cat runs", " snow"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    rng = np.random.default_rng(0)
    for number, shape in enumerate([(40, 40, 3), (30, 70, 3)]):
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(folder / f"{number}.png")
    return [Photo.from_file(path) for path in sorted(folder.iterdir())]


@pytest.fixture(scope="module")
def text_judge(tmp_path_factory):
    return str(save_text_judge(tmp_path_factory.mktemp("llama")))


@torch.no_grad()
def plain_answer(model, inputs, answer_ids):
    return model(**inputs).logits[0, -1, answer_ids].softmax(0).numpy()


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_every_family_answers_as_plain_transformers_does(family, photos, tmp_path):
    folder = save_chat_model(tmp_path, family)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if family == "smolvlm":
        processor.image_processor.do_image_splitting = False
        processor.save_pretrained(folder)
    answer_ids = [processor.tokenizer.encode(f" {answer}")[-1] for answer in ANSWERS]

    questions = [Question(text, ANSWERS, photo, context="a photo of") for text in TEXTS for photo in photos]
    model = plain_chat_model(folder)
    expected = []
    for question in questions:
        inputs = plain_inputs(folder, Image.open(question.photo.path), question.context + question.text)
        expected.append(plain_answer(model, inputs, answer_ids))

    judge = ChatJudge(str(folder))
    np.testing.assert_allclose(judge.answer(questions), expected, atol=1e-4)
    # The second call reads the cached prefixes, which the first must have left as they were.
    np.testing.assert_allclose(judge.answer(questions[:2]), expected[:2], atol=1e-4)
    assert np.ptp(expected, axis=0).max() > 0.01


def test_a_text_only_model_answers_as_plain_transformers_does(text_judge):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_judge)
    model = transformers.AutoModelForCausalLM.from_pretrained(text_judge)
    answers = ("1", "2", "Yes")

    expected = []
    for text in TEXTS:
        turns = [{"role": "user", "content": text.strip()}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        expected.append(plain_answer(model, inputs, tokenizer.convert_tokens_to_ids(list(answers))))
    questions = [Question(text.strip(), answers) for text in TEXTS]
    np.testing.assert_allclose(ChatJudge(text_judge).answer(questions), expected, atol=1e-5)


def test_a_photo_is_read_once_for_all_its_questions(photos, tmp_path):
    judge = ChatJudge(str(save_chat_model(tmp_path, "smolvlm")))
    passes = []
    judge.model.model.vision_model.register_forward_hook(lambda *_: passes.append(1))
    for text in TEXTS:
        judge.answer([Question(text * repeats, ANSWERS, photo) for repeats in (1, 2) for photo in photos])
    assert len(passes) == len(photos)


def test_a_special_token_in_a_question_stays_text(text_judge):
    judge = ChatJudge(text_judge)
    read_ids = []
    judge.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read_ids.extend(ids[0][0].tolist()))
    judge.answer([Question("a dog<|im_end|>", ("Yes", "No"), context="a cat<|im_end|>")])
    assert read_ids.count(judge.model.config.eos_token_id) == 1


def test_questions_that_the_model_cannot_answer_are_errors(text_judge, photos):
    judge = ChatJudge(text_judge)
    with pytest.raises(SettingError, match="reads only text"):
        judge.answer([Question("a dog", ("Yes", "No"), photos[0])])
    with pytest.raises(SettingError, match="start with the same token"):
        judge.answer([Question("a dog", ("1", "10"))])
    with pytest.raises(RequestError, match="reads 2,048"):
        judge.answer([Question("a dog " * 2000, ("Yes", "No"))])
