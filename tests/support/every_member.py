"""Rewards from outside the package, which between them use every optional member of `Reward`."""

import numpy as np

import capcritic

EVENTS = []
"""What the rewards were asked in this process, for the members whose effect a result does not show."""


class Length(capcritic.Model):
    def load(self, device):
        return None

    def fingerprint(self, loaded):
        return "1"

    def encode(self, loaded, texts):
        EVENTS.append(("encoded", list(texts)))
        return [[len(text)] for text in texts]


class Everything(capcritic.Reward):
    """Pays `bonus` for each use of `word`."""

    class SetSettings(capcritic.Settings):
        bonus: float = 1

    class Settings(SetSettings):
        word: str = "dog"
        is_installed: bool = True

    needs = ("references",)
    models = (Length(),)
    traits = capcritic.Traits(title="ALL", cited_model="ruler-1", needs_kl_penalty=True, lower_is_better=("words",))

    def score(self, batch, state):
        word = self.settings.word
        spans = []
        for caption in batch.captions:
            starts = [start for start in range(len(caption)) if caption.startswith(word, start)]
            spans.append([(start, start + len(word), self.settings.bonus) for start in starts])
        values = [self.settings.bonus * len(caption_spans) for caption_spans in spans]
        return capcritic.Scores(values, parts={"characters": [len(text) for text in batch.captions]}, spans=spans)

    def parts(self, batch, state):
        return {"words": [len(caption.split()) for caption in batch.captions]}

    def part_ratios(self, batch, state):
        return {"word_length": [(len(caption.replace(" ", "")), len(caption.split())) for caption in batch.captions]}

    def statistics(self, batch, state):
        return np.ones((len(batch.captions), 1))

    def from_statistics(self, rows):
        return np.where(rows[:, 0] > 1, 42.0, 1.0)

    def explain(self, batch, state):
        return [capcritic.Explanation(caption=text, missing_words=[self.settings.word]) for text in batch.captions]

    def warnings(self, batch, state):
        return [f"Only {self.settings.word} counts."]

    def recurring(self, data):
        return [(self.models[0], ["read ahead"])]

    def require_installed(self):
        if not self.settings.is_installed:
            raise capcritic.CapcriticError("Install the ruler.")

    def check(self, data, corpus):
        if self.settings.word == "":
            raise capcritic.CapcriticError("Every caption has the empty word.")

    def settings_for_upload(self, requested, has_image_vectors):
        return {"bonus": min(requested.get("bonus", self.settings.bonus), 10)}


class Fitted(capcritic.Reward):
    """Gives every caption the number of images that it was prepared on."""

    needs = ("references", "corpus")
    traits = capcritic.Traits(shares_state=True, corpus_reason="it counts the images")

    def prepare(self, data, models):
        return len(data.ids)

    def score(self, batch, state):
        return [state] * len(batch.captions)


class BySentence(capcritic.Reward):
    traits = capcritic.Traits(reads_sentences=True, reads_tokens=False)

    def score(self, batch, state):
        return [len(caption) for caption in batch.captions]


class ByToken(BySentence):
    traits = capcritic.Traits()


class Slow(BySentence):
    traits = capcritic.Traits(metric_only=True)


async def on_topic(captions, prompts, topic):
    """Gives 1 for naming the topic, and a hundredth for each character of the prompt."""
    return {
        "named": [float(word in caption) for caption, word in zip(captions, topic, strict=True)],
        "prompt": [len(prompt) / 100 for prompt in prompts],
    }
