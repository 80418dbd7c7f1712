"""Runs a transformers chat model as a judge. It reads a photo once, and answers all questions about it in batches."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import RequestError, SettingError
from capcritic.embedder.chat_models import copy_cache, needs_special_tokens, prefill
from capcritic.embedder.devices import without_cudnn_attention
from capcritic.embedder.image_budget import DEFAULT_IMAGE_TOKENS, configure_images
from capcritic.embedder.images.files import limit_aspect_ratio, open_image
from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.pretrained import (
    load_pretrained_component,
    load_processor,
    load_weights,
    model_fingerprint,
    vocabulary_digest,
)
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.models import Vectors

# These are put into the chat template and searched for, to find the text on either side of them.
_QUESTION_PLACEHOLDER = "The question to the judge"
_ANSWER_PLACEHOLDER = "The answer of the judge"

# This counts the shared prefix for every row, since each row gets its own copy of that prefix's keys and values.
_MAX_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32_768}
# The service cuts a request into slices, so one photo's questions can arrive in several calls.
_MAX_CACHED_PREFIXES = 4


class _Template(NamedTuple):
    """The text that the chat template puts around a question."""

    opening: str
    """The text before the question, including the placeholder of any photo, and without trailing spaces."""
    space_before_question: str
    closing: str
    """The text from the end of the question to the start of the answer."""


class _Prefix(NamedTuple):
    """What the model has read of the opening, the photo and the context that some questions share."""

    cache: Any
    length: int
    next_position: Tensor


class _Suffix(NamedTuple):
    """The rest of one question's prompt."""

    question_index: int
    """The question's position in the call."""
    token_ids: list[int]
    answer_ids: list[int]
    """The next token of each allowed answer."""


class ChatJudge(FrozenModel):
    """A chat model that gives the probability of each allowed answer to a question, from one next-token prediction."""

    def __init__(self, name: str) -> None:
        super().__init__()
        config = load_pretrained_component(transformers.AutoConfig, name)
        self._name = name
        self._sees_photos = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        if self._sees_photos:
            self.model: Any = load_weights(transformers.AutoModelForImageTextToText, name, config)
            self._processor: Any = load_processor(name)
            self._tokenizer: Any = self._processor.tokenizer
            configure_images(self._processor, self.model.config, DEFAULT_IMAGE_TOKENS, {})
        else:
            self.model = load_weights(transformers.AutoModelForCausalLM, name, config)
            self._processor = self._tokenizer = load_pretrained_component(transformers.AutoTokenizer, name)
        if not getattr(self._processor, "chat_template", None):
            raise ValueError("it has no chat template, so it is not a chat model")

        self._text_template = self._render_template(with_photo=False)
        self._photo_template = self._render_template(with_photo=True) if self._sees_photos else None
        self._max_tokens = getattr(config.get_text_config(), "max_position_embeddings", None) or torch.inf
        # The versions of transformers that verl and OpenRLHF require have the older name.
        has_new_name = "cache" in inspect.signature(self.model.forward).parameters
        self._cache_keyword = "cache" if has_new_name else "past_key_values"
        self._prefixes: OrderedDict[str, _Prefix] = OrderedDict()
        self.eval()

    def digest(self) -> str:
        usage = [self._text_template, self._photo_template, vocabulary_digest(self._tokenizer)]
        if self._sees_photos:
            usage.append(self._processor.image_processor.to_json_string())
        return model_fingerprint(self.model, repr(usage))

    @torch.inference_mode()
    @without_cudnn_attention()
    def answer(self, questions: Sequence[Question]) -> list[Vectors]:
        """Returns the probabilities of each question's allowed answers."""
        indices_by_prefix: dict[str, list[int]] = {}
        for index, question in enumerate(questions):
            indices_by_prefix.setdefault(question.prefix_key, []).append(index)

        probabilities: dict[int, Vectors] = {}
        for indices in indices_by_prefix.values():
            prefix = self._cached_prefix(questions[indices[0]])
            suffixes = [self._tokenize_suffix(index, questions[index]) for index in indices]
            probabilities |= self._answer_in_batches(prefix, suffixes)
        return [probabilities[index] for index in range(len(questions))]

    # The prompt

    def _render_template(self, with_photo: bool) -> _Template:
        def turn(role: str, text: str, has_photo: bool = False) -> dict[str, Any]:
            if not self._sees_photos:
                return {"role": role, "content": text}
            photo_parts = [{"type": "image"}] if has_photo else []
            return {"role": role, "content": [*photo_parts, {"type": "text", "text": text}]}

        def render(*turns: dict[str, Any], add_generation_prompt: bool) -> str:
            return self._processor.apply_chat_template(
                list(turns), tokenize=False, add_generation_prompt=add_generation_prompt, enable_thinking=False
            )

        question_turn = turn("user", _QUESTION_PLACEHOLDER, with_photo)
        prompt = render(question_turn, add_generation_prompt=True)
        answered = render(question_turn, turn("assistant", _ANSWER_PLACEHOLDER), add_generation_prompt=False)
        if answered.startswith(f"{prompt} {_ANSWER_PLACEHOLDER}"):
            prompt += " "  # SmolVLM's prompt ends in "Assistant:", and its answers start with a space.

        before_question, _, closing = prompt.partition(_QUESTION_PLACEHOLDER)
        opening = before_question.rstrip(" ")
        return _Template(opening, before_question[len(opening) :], closing)

    def _template_for(self, question: Question) -> _Template:
        if question.photo is None:
            return self._text_template
        if self._photo_template is None:
            raise SettingError(f"The judge {self._name} reads only text, and this reward shows it the photo.")
        return self._photo_template

    def _tokenize_text(self, text: str) -> list[int]:
        """Tokenizes text that may hold a caption. A special token that is spelt out in it stays ordinary text."""
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]

    def _tokenize_suffix(self, index: int, question: Question) -> _Suffix:
        template = self._template_for(question)
        text = question.text if question.context else template.space_before_question + question.text

        # Whatever tokens the answers share, such as the space before a digit, are read as part of the prompt.
        endings = [template.closing + answer for answer in question.answers]
        ids_by_answer = self._tokenizer(endings, add_special_tokens=False)["input_ids"]
        closing_ids = _shared_start(ids_by_answer)
        answer_ids = [ids[len(closing_ids)] for ids in ids_by_answer if len(ids) > len(closing_ids)]
        if len(set(answer_ids)) < len(question.answers):
            raise SettingError(
                f"Some of the answers {', '.join(question.answers)} start with the same token in {self._name}. "
                "Choose answers that one token tells apart, such as the digits 0 to 9."
            )
        return _Suffix(index, self._tokenize_text(text) + closing_ids, answer_ids)

    # The shared prefix

    def _cached_prefix(self, question: Question) -> _Prefix:
        key = question.prefix_key
        prefix = self._prefixes.pop(key, None) or self._read_prefix(question)
        self._prefixes[key] = prefix
        if len(self._prefixes) > _MAX_CACHED_PREFIXES:
            self._prefixes.popitem(last=False)
        return prefix

    def _read_prefix(self, question: Question) -> _Prefix:
        template = self._template_for(question)
        options = {
            "return_tensors": "pt",
            "add_special_tokens": needs_special_tokens(self._tokenizer, template.opening),
        }
        if question.photo:
            image = limit_aspect_ratio(open_image(question.photo))
            inputs = self._processor(
                text=[template.opening], images=[[image]], input_data_format="channels_last", **options
            )
        else:
            inputs = self._tokenizer([template.opening], return_token_type_ids=False, **options)
        inputs.pop("attention_mask", None)

        if question.context:
            _append_tokens(inputs, self._tokenize_text(template.space_before_question + question.context))
        length = inputs["input_ids"].shape[1]
        self._require_room_for(length)

        inputs = {name: self._to_model(tensor) for name, tensor in inputs.items()}
        output, next_position = prefill(self.model, inputs, logits_to_keep=1)
        return _Prefix(getattr(output, self._cache_keyword), length, next_position)

    def _to_model(self, tensor: Tensor) -> Tensor:
        dtype = self.model.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype)

    def _require_room_for(self, token_count: int) -> None:
        if token_count > self._max_tokens:
            raise RequestError(
                f"A question to the judge has {token_count:,} tokens, and {self._name} reads {self._max_tokens:,}."
            )

    # The questions

    def _answer_in_batches(self, prefix: _Prefix, suffixes: list[_Suffix]) -> dict[int, Vectors]:
        def token_count(suffix: _Suffix) -> int:
            return prefix.length + len(suffix.token_ids)

        by_length = sorted(suffixes, key=token_count)  # Neighbours then need little padding.
        self._require_room_for(token_count(by_length[-1]))

        probabilities = {}
        for batch in batches_by_weight(by_length, token_count, _MAX_TOKENS_PER_BATCH[self.device.type]):
            for suffix, logits in zip(batch, self._next_token_logits(prefix, batch), strict=True):
                probabilities[suffix.question_index] = logits[suffix.answer_ids].float().softmax(0).cpu().numpy()
        return probabilities

    def _next_token_logits(self, prefix: _Prefix, suffixes: list[_Suffix]) -> Tensor:
        """Returns the logits of the token after each suffix, as [suffixes, vocabulary]."""
        # The padding is on the right, where a causal model's real tokens never see it, so no mask is needed.
        token_ids = pad_sequence([torch.tensor(suffix.token_ids) for suffix in suffixes], batch_first=True)
        rows = torch.arange(len(suffixes), device=self.device)
        last_columns = torch.tensor([len(suffix.token_ids) - 1 for suffix in suffixes], device=self.device)
        positions = prefix.next_position + torch.arange(token_ids.shape[1], device=self.device)

        cache = copy_cache(prefix.cache)
        cache.reorder_cache(torch.zeros_like(rows))

        def keep_last_tokens(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0][rows, last_columns][:, None]

        with self.model.get_output_embeddings().register_forward_pre_hook(keep_last_tokens):
            output = self.model(
                input_ids=token_ids.to(self.device),
                position_ids=positions.expand(len(suffixes), -1),
                use_cache=True,
                **{self._cache_keyword: cache},
            )
        return output.logits[:, 0]


def _shared_start(sequences: list[list[int]]) -> list[int]:
    shared = []
    for ids in zip(*sequences, strict=False):
        if len(set(ids)) > 1:
            break
        shared.append(ids[0])
    return shared


def _append_tokens(inputs: Any, token_ids: list[int]) -> None:
    """Appends text to a processor's output. Its other values for each token, such as token types, get zeros."""
    prompt_shape = inputs["input_ids"].shape
    new_ids = torch.tensor([token_ids])
    for name, tensor in list(inputs.items()):
        if tensor.shape == prompt_shape:
            addition = new_ids if name == "input_ids" else torch.zeros_like(new_ids)
            inputs[name] = torch.cat([tensor, addition], dim=1)
