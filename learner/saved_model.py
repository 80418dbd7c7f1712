"""A model folder: the captioner, its vocabulary, its image encoder and its detector, as safetensors and JSON."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import safetensors.torch
import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from torch import nn

from capcritic.common.errors import DamagedError, SettingError, StorageError
from capcritic.common.files import read_record, replacing_folder, write_json
from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder
from capcritic.embedder.images.detector import Detector
from capcritic.embedder.pretrained import weights_digest
from capcritic.learner.data.chat_features import cached_chat_images, compute_chat_features
from capcritic.learner.data.features import FeatureExtractor, ImageSet, build_extractor, cached_images
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.policies.captioner import Captioner, Source
from capcritic.learner.policies.pretrained.chat_check import check_incremental_decoding
from capcritic.learner.policies.pretrained.chat_storage import (
    ChatModel,
    load_adapted,
    load_chat,
)
from capcritic.learner.policies.pretrained.families import is_chat_model
from capcritic.learner.policies.pretrained.storage import ImageTower, load_captioner_and_tower, save_full_model
from capcritic.learner.policies.pretrained.text_decoder import PretrainedCaptioner
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.settings import DecodingSettings, ModelSettings
from capcritic.learner.training.checkpoints import storable_tensors
from capcritic.learner.user_captioner import UserCaptioner, require_named_captioner

MODELS_FOLDER = "models"
"""The subfolder of a run that has one model folder for each stage."""
_CARD_FILE = "model.json"
_WEIGHTS_FILE = "captioner.safetensors"
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(?:@\S+)?")
_ENCODER_FOLDERS: dict[Source, str] = {"image": "encoder", "objects": "detector"}


class ModelCard(BaseModel):
    """The content of a model folder's `model.json`, which is all that is needed to rebuild the model."""

    format_version: int = 6
    stage: str
    """The stage that produced the weights: `start`, `xe` or `rl`."""
    val_cider: float | None = None
    val_gain: float | None = None
    """The validation reward minus the starting model's, if this is an RL model that was chosen by its reward."""
    model: ModelSettings
    decoding: DecodingSettings
    encoder: EncoderDescription | None
    feature_size: int | None = None
    """The size of the precomputed features that the model takes, if it has no encoder."""
    detector: EncoderDescription | None = None
    object_size: int | None = None
    """The size of the precomputed objects that the model takes, if it has an object stream and no detector."""
    recipe: dict[str, Any]
    """The recipe that the model was trained with. Captioning does not need it, and `--from` starts from it."""
    words: list[str]
    """The vocabulary. It is empty for a pretrained model, whose tokenizer and encoder are saved by transformers."""
    trigrams: list[int] = Field(default_factory=list)
    """The packed trigrams of the training captions, for `decoding.unseen_cost`."""
    base_digest: str | None = None
    """The digest of the weights that a LoRA adapter was trained on, which are not in the folder."""
    digests: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file of weights, by its path in the folder. Earlier versions have none."""

    @property
    def precomputed(self) -> dict[Source, int]:
        """The size of each kind of features that the model must be given, since it cannot compute them."""
        sizes: dict[Source, int | None] = {"image": self.feature_size, "objects": self.object_size}
        return {source: size for source, size in sizes.items() if size}


@dataclass
class SavedModel:
    """A captioner with its card and its image encoders, which are saved and loaded together.

    This class is for a captioner that is trained from scratch. Its subclasses are for pretrained models.
    """

    card: ModelCard
    captioner: Captioner
    encoders: dict[Source, ImageEncoder]
    user_captioner: UserCaptioner | None = field(default=None, kw_only=True)
    """The user's own class, if the captioner is of one."""
    is_chat: ClassVar[bool] = False

    @classmethod
    def untrained(
        cls, card: ModelCard, encoders: dict[Source, ImageEncoder], user_captioner: UserCaptioner | None = None
    ) -> Self:
        """Builds the captioner that the card describes, with random weights."""
        encoder_sizes = {source: encoder.feature_shape[-1] for source, encoder in encoders.items()}
        known_sizes = card.precomputed | encoder_sizes
        if set(known_sizes) != set(card.model.sources):
            raise StorageError(f"A {_CARD_FILE} needs an encoder or a size for each stream of its model.")

        sizes = {source: known_sizes[source] for source in card.model.sources}  # The streams are built in this order.
        vocabulary = Vocabulary(card.words, card.model.tokenizer, card.trigrams)
        captioner: Captioner
        if user_captioner:
            captioner = user_captioner.build(vocabulary, sizes["image"], card.model.settings)
        else:
            captioner = card.model.build(vocabulary, sizes)
        return cls(card, captioner, encoders, user_captioner=user_captioner)

    @staticmethod
    def pretrained(card: ModelCard, name: str) -> "SavedModel":
        """Loads a transformers model, by its name on the hub or its folder."""
        if is_chat_model(name):
            return _SavedChatModel.wrap(card, load_chat(name, card.model))
        captioner, tower = load_captioner_and_tower(name, card.model)
        return _SavedImageToTextModel(card, captioner, {"image": tower})

    @staticmethod
    def load(folder: Path, user_captioner: UserCaptioner | None = None, prompt: str | None = None) -> "SavedModel":
        """Loads a model folder of any kind onto the CPU. Raises `StorageError` if it is damaged.

        A model of a user's own class needs that class as `user_captioner`. Nothing that the folder names is imported.
        `prompt` replaces the prompt that a pretrained model was trained with.
        """
        card = _read_verified_card(folder)
        if prompt is not None:
            if not card.model.pretrained:
                raise SettingError(f"The model in {folder} was trained from scratch, so it takes no prompt.")
            card.model = card.model.model_copy(update={"prompt": prompt})
        require_named_captioner(card.model, user_captioner, owner=f"The model in {folder}")
        if card.model.lora_rank:
            return _SavedChatModel.wrap(card, load_adapted(folder.resolve(), card.model, card.base_digest))
        if card.model.pretrained:
            return SavedModel.pretrained(card, str(folder.resolve()))

        encoders: dict[Source, ImageEncoder] = {}
        if card.encoder:
            encoders["image"] = ImageEncoder.load(folder / _ENCODER_FOLDERS["image"], card.encoder)
        if card.detector:
            encoders["objects"] = Detector.load(folder / _ENCODER_FOLDERS["objects"], card.detector)

        with torch.random.fork_rng(devices=[]):  # Loading must not change the caller's random numbers.
            model = SavedModel.untrained(card, encoders, user_captioner)
        try:
            model.captioner.load_state_dict(safetensors.torch.load_file(folder / _WEIGHTS_FILE))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise StorageError(f"Cannot load {folder / _WEIGHTS_FILE}: {error}") from error
        return model

    def reload(self, folder: Path) -> "SavedModel":
        """Returns this model as a stage saved it in `folder`, on the same device. Do not use `self` afterwards."""
        return SavedModel.load(folder, self.user_captioner).to(self.captioner.device)

    def save(self, folder: Path) -> None:
        """Writes the model, and replaces `folder` only once all of it has been written."""
        with replacing_folder(folder) as draft:
            try:
                self._save_weights(draft)
            except SafetensorError as error:  # This is how safetensors reports a full disk.
                raise OSError(str(error)) from error
            weight_files = sorted(draft.rglob("*.safetensors"))
            self.card.digests = {file.relative_to(draft).as_posix(): _hash_file(file) for file in weight_files}
            write_json(draft / _CARD_FILE, self.card.model_dump(mode="json"))

    def _save_weights(self, folder: Path) -> None:
        weights = storable_tensors(self.captioner.state_dict())
        (folder / _WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
        for source, encoder in self.encoders.items():
            encoder.save(folder / _ENCODER_FOLDERS[source])

    def prepare_export(self) -> "SavedModel":
        """Returns a model that transformers alone can load, with any adapter merged. Do not use `self` afterwards."""
        raise StorageError("Only a model that was trained with --model can be exported for transformers.")

    def to(self, device: torch.device) -> Self:
        """Moves the captioner and the encoders to `device` in place, and returns this model."""
        self.captioner.to(device)
        for encoder in self.encoders.values():
            encoder.to(device)
        return self

    def check(self, device: torch.device) -> None:
        """Raises `SettingError` if the model could not be trained on `device`. Only a chat model needs this check."""

    @property
    def fingerprints(self) -> dict[Source, str]:
        """A digest of each image encoder, which changes whenever its features would."""
        return {source: encoder.fingerprint() for source, encoder in self.encoders.items()}

    def weights_digest(self) -> str:
        """Returns a digest of the captioner's weights, by which a resumed run knows the model that it began with."""
        return weights_digest(self.captioner)

    def cached_images(self, photos: Sequence[CaptionedPhoto], source: Source, cache_root: Path, label: str) -> ImageSet:
        """Fills the feature cache for one stream, and returns a set that reads the photos' features from it."""
        return cached_images(photos, self.encoders[source], cache_root, label)

    def feature_extractors(self) -> dict[Source, FeatureExtractor]:
        """Returns an extractor for each stream that has an encoder, for photos that are not worth caching."""
        return {source: build_extractor(encoder) for source, encoder in self.encoders.items()}


class _SavedImageToTextModel(SavedModel):
    """A pretrained model that has no chat template, such as BLIP. It is saved whole, in the format of transformers."""

    def _save_weights(self, folder: Path) -> None:
        captioner = cast(PretrainedCaptioner, self.captioner)
        tower = cast(ImageTower, self.encoders["image"])
        save_full_model(captioner, tower, self.card.decoding, folder)

    def prepare_export(self) -> SavedModel:
        return self


@dataclass
class _SavedChatModel(SavedModel):
    """A chat model. `encoders` is empty, since its vision tower stays frozen inside it."""

    chat_model: ChatModel
    is_chat = True

    @classmethod
    def wrap(cls, card: ModelCard, chat_model: ChatModel) -> Self:
        """Returns a saved model for `chat_model`, with a copy of the card that has the digest of its base weights."""
        card = card.model_copy(update={"base_digest": chat_model.base_digest})
        return cls(card=card, captioner=chat_model.captioner, encoders={}, chat_model=chat_model)

    def reload(self, folder: Path) -> SavedModel:
        if not self.chat_model.lora:
            return super().reload(folder)
        # Only the adapter is read, since a device may have no room for the base model twice.
        card = _read_verified_card(folder)
        self.chat_model.load_adapter_weights(folder)
        return self.wrap(card, self.chat_model)

    def _save_weights(self, folder: Path) -> None:
        self.chat_model.save(self.card.decoding, folder)

    def prepare_export(self) -> SavedModel:
        if not self.chat_model.lora:
            return self
        self.card.model = self.card.model.model_copy(update={"lora_rank": 0})
        self.card.recipe["model"]["lora_rank"] = 0
        return self.wrap(self.card, self.chat_model.merge_adapter())

    def to(self, device: torch.device) -> Self:
        self.chat_model.move(device)
        return self

    def check(self, device: torch.device) -> None:
        self.to(device)
        check_incremental_decoding(self.chat_model, str(self.card.model.pretrained))

    @property
    def fingerprints(self) -> dict[Source, str]:
        return {"image": self.chat_model.tower.fingerprint()}

    def weights_digest(self) -> str:
        if self.chat_model.base_digest is None:
            return super().weights_digest()
        # The base model was hashed when it was loaded.
        adapter = nn.ParameterList(weight for weight in self.captioner.parameters() if weight.requires_grad)
        return weights_digest(adapter, salt=self.chat_model.base_digest)

    def cached_images(self, photos: Sequence[CaptionedPhoto], source: Source, cache_root: Path, label: str) -> ImageSet:
        return cached_chat_images(photos, self.chat_model.tower, cache_root, label)

    def feature_extractors(self) -> dict[Source, FeatureExtractor]:
        tower = self.chat_model.tower
        return {"image": FeatureExtractor(preprocess=tower.preprocess, extract=partial(compute_chat_features, tower))}


def export_for_transformers(path: Path, out: Path) -> None:
    """Saves the model at `path`, or a run's best model, into the new folder `out`, for plain transformers to load."""
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_empty_folder:
        raise StorageError(f"{out} exists. Give a new folder.")

    folder = find_model(path)
    settings = read_card(folder).model
    if settings.is_user_captioner:
        raise StorageError(
            f"{folder} holds the captioner {settings.kind}, which is not a transformers model, so it cannot be "
            f"exported. Its state dict is {folder / _WEIGHTS_FILE}."
        )
    SavedModel.load(folder).prepare_export().save(out)


def is_transformers_model(name: str) -> bool:
    """Returns whether `name` is a hub model's name or a transformers folder, and not a run or a model of a run."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").is_file() and not (path / _CARD_FILE).exists()
    # A mistyped path such as "runs/mien" has the form of a hub name, and must not be sent to the hub.
    hub_name = _HUB_NAME.fullmatch(name)
    return hub_name is not None and not Path(hub_name["owner"]).exists()


def find_model(path: Path) -> Path:
    """Returns `path` if it is a model folder. If it is a run, returns the model that did best in validation."""
    if (path / _CARD_FILE).is_file():
        return path

    # A folder whose name starts with a dot is a draft that is still being written.
    folders = [card_file.parent for card_file in sorted(path.glob(f"{MODELS_FOLDER}/[!.]*/{_CARD_FILE}"))]
    if not folders:
        reason = "holds no model (a run has one after its first validation)" if path.exists() else "does not exist"
        raise StorageError(f"{path} {reason}. Give a run folder, or a model folder with a {_CARD_FILE}.")

    cards = {folder: read_card(folder) for folder in folders}
    chosen_by_reward = any(card.val_gain is not None for card in cards.values())
    if chosen_by_reward:
        return max(folders, key=lambda folder: cards[folder].val_gain or 0)
    return max(folders, key=lambda folder: cards[folder].val_cider or 0)


def read_card(folder: Path) -> ModelCard:
    """Reads a model folder's card, without loading or verifying its weights."""
    return read_record(ModelCard, folder / _CARD_FILE)


def _read_verified_card(folder: Path) -> ModelCard:
    """Reads a model folder's card. Raises `DamagedError` if the weights beside it are not those that were saved."""
    card = read_card(folder)
    for file in sorted(folder.rglob("*.safetensors")):
        expected_digest = card.digests.get(file.relative_to(folder).as_posix())
        if expected_digest is not None and _hash_file(file) != expected_digest:
            raise DamagedError(
                f"{file} is damaged: its content is not what was saved. Restore it from a copy. If you changed it on "
                f"purpose, remove 'digests' from {folder / _CARD_FILE}."
            )
    return card


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
