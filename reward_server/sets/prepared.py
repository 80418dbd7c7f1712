"""From a definition to the arrays that rewards read."""

from dataclasses import replace

from capcritic.common.errors import DataError
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.hinge.ranking import Draw, Ranker, Ranking
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.sets.definition import SetDefinition


def build(definition: SetDefinition, name: str) -> ReferenceSet:
    return replace(ReferenceSet.build(definition.references, definition.tokenizer), name=name)


def without_frequencies(tokenizer: str) -> ReferenceSet:
    """Stands in where every item brings its references, and no reward that is asked for needs a corpus."""
    return build(SetDefinition({"": ["none"]}, tokenizer), name="")


def require_like(definition: SetDefinition, other: SetDefinition) -> None:
    """For a set that is ranked as `other` is."""

    def traits(each: SetDefinition) -> tuple[object, ...]:
        return each.tokenizer, each.hinge, None if each.image_vectors is None else each.image_vectors.shape[1]

    if other.ranked_as or traits(definition) != traits(other):
        raise DataError(
            "ranked_as must name a set that has no ranked_as of its own, and that has this one's tokenizer, hinge "
            "settings and size of image vectors."
        )


def with_hinge(
    built: ReferenceSet, definition: SetDefinition, embedder: Embedder, ranker: Ranker | None = None
) -> ReferenceSet:
    """`ranker` is that of the set that it is ranked as."""
    references, tokenizer, settings = definition.references, definition.tokenizer, definition.hinge
    images = definition.image_vectors if settings.uses_images else None
    if ranker is None:
        Draw.of(references, tokenizer, settings).require_unpaired(references, references, tokenizer)
        ranker = Ranker.fit(references, images, tokenizer, settings, embedder)
    return replace(built, ranking=Ranking.build(ranker, references, images, tokenizer))
