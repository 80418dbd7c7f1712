"""BERT and DeBERTa on a CPU, with the texts of a pass laid end to end, so that no arithmetic goes into padding."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

Texts = Sequence[Sequence[int]]


class Unpadded(nn.Module):
    """Runs the model's own layers, all but attention, which is the only one to know where a text ends."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._heads = model, model.config.num_attention_heads
        self._inputs = nn.ModuleList(_as_one(self._projections(each.attention.self)) for each in model.encoder.layer)

    @staticmethod
    def of(model: Any) -> "Unpadded | None":
        """None for any other family, and for the variants of these that attend in another way."""
        config = model.config
        if config.model_type == "bert":
            is_usual = getattr(config, "position_embedding_type", "absolute") == "absolute" and not config.is_decoder
            return Unpadded(model) if is_usual else None
        is_v3 = config.model_type == "deberta-v2" and getattr(config, "share_att_key", False) and not model.encoder.conv
        has_both = is_v3 and config.relative_attention and {*(config.pos_att_type or ())} == {"c2p", "p2c"}
        return _Deberta(model) if has_both else None

    def forward(self, texts: Texts, kinds: Texts | None = None, only_first: bool = False) -> Iterator[Tensor]:
        """Each layer's output, [tokens, size]. With `only_first`, the last one has only each text's first token."""
        lengths, layers = [*map(len, texts)], self._model.encoder.layer
        ids, positions = _flat(texts), _flat([*map(range, lengths)])
        kind_ids = _flat(kinds) if kinds else torch.zeros_like(ids)
        hidden = self._model.embeddings(input_ids=ids, token_type_ids=kind_ids, position_ids=positions)[0]
        for number, (layer, inputs) in enumerate(zip(layers, self._inputs, strict=True)):
            seen = self._attended(number, inputs(hidden).unflatten(1, (3, self._heads, -1)), lengths)
            if only_first and number == len(layers) - 1:
                starts = torch.tensor([0, *accumulate(lengths[:-1])])
                seen, hidden = seen[starts], hidden[starts]
            hidden = layer.attention.output(seen.flatten(1), hidden)
            hidden = layer.output(layer.intermediate(hidden), hidden)
            yield hidden

    def _projections(self, attention: Any) -> list[nn.Linear]:
        return [attention.query, attention.key, attention.value]

    def _attended(self, layer: int, inputs: Tensor, lengths: list[int]) -> Tensor:
        """From [tokens, 3, heads, size], which are queries, keys and values, to [tokens, heads, size]."""
        runs = [(len([*same]), length) for length, same in groupby(lengths)]
        parts = zip(runs, inputs.split([count * length for count, length in runs]), strict=True)
        seen = (scaled_dot_product_attention(*part.unflatten(0, run).permute(2, 0, 3, 1, 4)) for run, part in parts)
        return torch.cat([each.transpose(1, 2).flatten(0, 1) for each in seen])


class _Deberta(Unpadded):
    """A token also attends by its distance from the other. What each distance projects to is computed once."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        distances = model.encoder.get_rel_embedding()
        # For each layer, the distances as queries and as keys: [2, heads, size, distances].
        self._tables = [
            each(distances).unflatten(1, (3, self._heads, -1))[:, :2].permute(1, 2, 3, 0).contiguous()
            for each in self._inputs
        ]
        longest = torch.empty(1, model.config.max_position_embeddings, 1)
        self._places = (model.encoder.get_rel_pos(longest)[0] + len(distances) // 2).clamp(0, len(distances) - 1)

    def _projections(self, attention: Any) -> list[nn.Linear]:
        return [attention.query_proj, attention.key_proj, attention.value_proj]

    def _attended(self, layer: int, inputs: Tensor, lengths: list[int]) -> Tensor:
        return torch.cat([self._of_one_text(self._tables[layer], part) for part in inputs.split(lengths)])

    def _of_one_text(self, tables: Tensor, inputs: Tensor) -> Tensor:
        queries, keys, values = inputs.permute(1, 2, 0, 3)
        places = self._places[: len(inputs), : len(inputs)]
        first, last = int(places[0, -1]), int(places[-1, 0])  # Of the distances that occur in a text so long.
        as_queries, as_keys = tables[..., first : last + 1]
        places = (places - first).expand(self._heads, -1, -1)
        scores = (queries @ as_keys).gather(2, places).add_((as_queries.mT @ keys.mT).gather(1, places))
        scores = scores.baddbmm_(queries, keys.mT).mul_((3 * queries.shape[2]) ** -0.5)
        return (scores.softmax(2) @ values).transpose(0, 1)


def _flat(rows: Texts) -> Tensor:
    return torch.tensor([[*chain.from_iterable(rows)]])


@torch.no_grad()
def _as_one(layers: list[nn.Linear]) -> nn.Linear:
    """One layer that gives their outputs side by side. They share its weights, which then take no more room."""
    joined = nn.Linear(layers[0].in_features, sum(each.out_features for each in layers), device="meta")
    joined.weight = nn.Parameter(torch.cat([each.weight for each in layers]))
    joined.bias = nn.Parameter(torch.cat([each.bias for each in layers]))
    for layer, own in zip(layers, joined.weight.chunk(len(layers)), strict=True):
        layer.weight.data = own
    return joined
