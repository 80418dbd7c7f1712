"""A model folder: the captioner, its vocabulary, its image encoder and its detector, as safetensors and JSON."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import safetensors.torch
import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError

from capcritic.common.errors import DamagedError, StorageError
from capcritic.common.files import read_record, replacing_folder, write_json
from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder
from capcritic.embedder.images.detector import Detector
from capcritic.learner.data.features import ImageSet, PhotoReader, cached_images, reader_of
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.data.prompts import cached_prompts, prompt_features
from capcritic.learner.policies.captioner import Captioner, Source
from capcritic.learner.policies.pretrained.chat_storage import ChatHalves, load_adapted, load_chat, require_faithful
from capcritic.learner.policies.pretrained.families import is_chat_model
from capcritic.learner.policies.pretrained.storage import ImageTower, load_halves, save_whole
from capcritic.learner.policies.pretrained.text_half import PretrainedCaptioner
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.settings import DecodingSettings, ModelSettings

MODELS_FOLDER = "models"
_CARD, _WEIGHTS = "model.json", "captioner.safetensors"
_ENCODER_FOLDERS: dict[Source, str] = {"image": "encoder", "objects": "detector"}


class ModelCard(BaseModel):
    format_version: int = 6
    stage: str
    val_cider: float | None = None
    val_gain: float | None = None
    """For an RL model that was chosen by its reward: by how much that is above the starting model's."""
    model: ModelSettings
    decoding: DecodingSettings
    encoder: EncoderDescription | None
    feature_size: int | None = None
    """Of the precomputed features that a model without an encoder takes."""
    detector: EncoderDescription | None = None
    object_size: int | None = None
    """The same two for the object stream."""
    recipe: dict[str, Any]
    """How it was trained. Captioning does not need it; `--from` starts from it."""
    words: list[str]
    """Empty for a pretrained model. Its files, encoder and tokenizer included, are as transformers saves them."""
    trigrams: list[int] = Field(default_factory=list)
    """For `decoding.unseen_cost`."""
    base_digest: str | None = None
    """Of the weights that its LoRA adapter was trained on, which are not in the folder."""
    digests: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file of weights, by its path in the folder. Earlier versions have none."""

    @property
    def precomputed(self) -> dict[Source, int]:
        """The size of each kind of features that the model must be given, since it cannot compute them."""
        sizes: dict[Source, int | None] = {"image": self.feature_size, "objects": self.object_size}
        return {source: size for source, size in sizes.items() if size}


@dataclass
class SavedModel:
    """One of our own captioners. Its subclasses hold all that differs for a pretrained one."""

    card: ModelCard
    captioner: Captioner
    encoders: dict[Source, ImageEncoder]
    is_chat: ClassVar[bool] = False

    def save(self, folder: Path) -> None:
        with replacing_folder(folder) as draft:
            try:
                self._save_weights(draft)
            except SafetensorError as error:  # How its writer reports a full disk.
                raise OSError(str(error)) from error
            files = sorted(draft.rglob("*.safetensors"))
            self.card.digests = {file.relative_to(draft).as_posix(): _digest_of(file) for file in files}
            write_json(draft / _CARD, self.card.model_dump(mode="json"))

    def _save_weights(self, folder: Path) -> None:
        (folder / _WEIGHTS).write_bytes(safetensors.torch.save(self.captioner.state_dict()))
        for source, encoder in self.encoders.items():
            encoder.save(folder / _ENCODER_FOLDERS[source])

    @staticmethod
    def pretrained(card: ModelCard, name: str) -> "SavedModel":
        if is_chat_model(name):
            return _SavedChat.of(card, load_chat(name, card.model))
        captioner, tower = load_halves(name, card.model)
        return _SavedWhole(card, captioner, {"image": tower})

    @classmethod
    def untrained(cls, card: ModelCard, encoders: dict[Source, ImageEncoder]) -> Self:
        known = card.precomputed | {source: encoder.feature_shape[-1] for source, encoder in encoders.items()}
        if set(known) != set(card.model.sources):
            raise StorageError(f"A {_CARD} needs an encoder or a size for each stream of its model.")
        sizes = {source: known[source] for source in card.model.sources}
        return cls(card, card.model.build(Vocabulary(card.words, card.model.tokenizer, card.trigrams), sizes), encoders)

    @staticmethod
    def load(folder: Path) -> "SavedModel":
        card = _checked_card(folder)
        if card.model.lora_rank:
            return _SavedChat.of(card, load_adapted(folder.resolve(), card.model, card.base_digest))
        if card.model.pretrained:
            return SavedModel.pretrained(card, str(folder.resolve()))
        encoders: dict[Source, ImageEncoder] = {}
        if card.encoder:
            encoders["image"] = ImageEncoder.load(folder / _ENCODER_FOLDERS["image"], card.encoder)
        if card.detector:
            encoders["objects"] = Detector.load(folder / _ENCODER_FOLDERS["objects"], card.detector)
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random numbers alone.
            model = SavedModel.untrained(card, encoders)
        try:
            model.captioner.load_state_dict(safetensors.torch.load_file(folder / _WEIGHTS))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise StorageError(f"Cannot load {folder / _WEIGHTS}: {error}") from error
        return model

    def as_saved(self, folder: Path) -> "SavedModel":
        """This model as it was at another stage, on the same device. This one may be used up."""
        return SavedModel.load(folder).to(self.captioner.device)

    def whole(self) -> "SavedModel":
        """With any adapter merged in, so that transformers alone loads it. This one may be used up."""
        raise StorageError("Only a model that was trained with --model can be exported for transformers.")

    def to(self, device: torch.device) -> Self:
        self.captioner.to(device)
        for encoder in self.encoders.values():
            encoder.to(device)
        return self

    def check(self, device: torch.device) -> None:
        """Raises if it could not be trained there."""

    @property
    def fingerprints(self) -> dict[Source, str]:
        return {source: encoder.fingerprint() for source, encoder in self.encoders.items()}

    def cached(self, photos: Sequence[CaptionedPhoto], source: Source, root: Path, label: str) -> ImageSet:
        """The photos' features for one stream, from the cache, which is filled first."""
        return cached_images(photos, self.encoders[source], root, label)

    def readers(self) -> dict[Source, PhotoReader]:
        """For photos that are seen once."""
        return {source: reader_of(encoder) for source, encoder in self.encoders.items()}


class _SavedWhole(SavedModel):
    def _save_weights(self, folder: Path) -> None:
        captioner, tower = cast(PretrainedCaptioner, self.captioner), cast(ImageTower, self.encoders["image"])
        save_whole(captioner, tower, self.card.decoding, folder)

    def whole(self) -> SavedModel:
        return self


@dataclass
class _SavedChat(SavedModel):
    """It has no encoder of its own to train or save, since its vision half is frozen inside it."""

    halves: ChatHalves
    is_chat = True

    @classmethod
    def of(cls, card: ModelCard, halves: ChatHalves) -> Self:
        return cls(card.model_copy(update={"base_digest": halves.base_digest}), halves.captioner, {}, halves)

    def _save_weights(self, folder: Path) -> None:
        self.halves.save(self.card.decoding, folder)

    def as_saved(self, folder: Path) -> SavedModel:
        if not self.halves.lora:
            return super().as_saved(folder)
        card = _checked_card(folder)
        self.halves.read_adapter(folder)  # A device may have no room for the base model twice.
        return self.of(card, self.halves)

    def whole(self) -> SavedModel:
        if not self.halves.lora:
            return self
        self.card.model = self.card.model.model_copy(update={"lora_rank": 0})
        self.card.recipe["model"]["lora_rank"] = 0
        return self.of(self.card, self.halves.merged())

    def to(self, device: torch.device) -> Self:
        self.halves.move(device)
        return self

    def check(self, device: torch.device) -> None:
        require_faithful(self.to(device).halves, str(self.card.model.pretrained))

    @property
    def fingerprints(self) -> dict[Source, str]:
        return {"image": self.halves.tower.fingerprint()}

    def cached(self, photos: Sequence[CaptionedPhoto], source: Source, root: Path, label: str) -> ImageSet:
        return cached_prompts(photos, self.halves.tower, root, label)

    def readers(self) -> dict[Source, PhotoReader]:
        tower = self.halves.tower
        return {"image": PhotoReader(tower.opened, partial(prompt_features, tower))}


def export_whole(path: Path, out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise StorageError(f"{out} exists. Give a new folder.")
    SavedModel.load(find_model(path)).whole().save(out)


def read_card(folder: Path) -> ModelCard:
    return read_record(ModelCard, folder / _CARD)


def _checked_card(folder: Path) -> ModelCard:
    """The card, once the weights beside it are known to be those that were saved."""
    card = read_card(folder)
    for file in sorted(folder.rglob("*.safetensors")):
        expected = card.digests.get(file.relative_to(folder).as_posix())
        if expected is not None and _digest_of(file) != expected:
            raise DamagedError(
                f"{file} is damaged: its content is not what was saved. Restore it from a copy. If you changed it on "
                f"purpose, remove 'digests' from {folder / _CARD}."
            )
    return card


def _digest_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def find_model(path: Path) -> Path:
    """`path` itself if it is a model folder; for a run, the best of its models on the validation split."""
    if (path / _CARD).is_file():
        return path
    folders = [card.parent for card in sorted(path.glob(f"{MODELS_FOLDER}/[!.]*/{_CARD}"))]
    if not folders:
        reason = "holds no model (a run has one after its first validation)" if path.exists() else "does not exist"
        raise StorageError(f"{path} {reason}. Give a run folder, or a model folder with a {_CARD}.")
    cards = {folder: read_card(folder) for folder in folders}
    by_reward = any(card.val_gain is not None for card in cards.values())
    return max(folders, key=lambda folder: (cards[folder].val_gain if by_reward else cards[folder].val_cider) or 0)
