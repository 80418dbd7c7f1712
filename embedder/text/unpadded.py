"""Runs BERT and DeBERTa on a CPU with sequence packing: a batch's texts are concatenated instead of padded."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

IdsByText = Sequence[Sequence[int]]
"""A sequence of ids for each text of a batch."""


class UnpaddedBert(nn.Module):
    """Runs a BERT model on concatenated texts.

    It calls the model's own layers, except for attention, which is the only step that must know where a text ends.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._heads = model.config.num_attention_heads
        self._qkv_layers = nn.ModuleList()
        for layer in model.encoder.layer:
            self._qkv_layers.append(_fuse_linear_layers(self._qkv_projections(layer.attention.self)))

    def forward(
        self, token_ids: IdsByText, token_type_ids: IdsByText | None = None, only_class_tokens: bool = False
    ) -> Iterator[Tensor]:
        """Yields each layer's output as [tokens, size].

        With `only_class_tokens`, the last layer is computed only for the first token of each text.
        """
        lengths = [len(text) for text in token_ids]
        packed_ids = _pack(token_ids)
        position_ids = _pack([range(length) for length in lengths])
        type_ids = _pack(token_type_ids) if token_type_ids else torch.zeros_like(packed_ids)
        hidden = self._model.embeddings(input_ids=packed_ids, token_type_ids=type_ids, position_ids=position_ids)[0]

        layers = self._model.encoder.layer
        for layer_index, (layer, qkv_layer) in enumerate(zip(layers, self._qkv_layers, strict=True)):
            qkv = qkv_layer(hidden).unflatten(1, (3, self._heads, -1))
            context = self._attend(layer_index, qkv, lengths)

            if only_class_tokens and layer_index == len(layers) - 1:
                first_tokens = torch.tensor([0, *accumulate(lengths[:-1])])
                context = context[first_tokens]
                hidden = hidden[first_tokens]

            hidden = layer.attention.output(context.flatten(1), hidden)
            hidden = layer.output(layer.intermediate(hidden), hidden)
            yield hidden

    def _qkv_projections(self, attention: Any) -> list[nn.Linear]:
        """Returns an attention module's query, key and value projections."""
        return [attention.query, attention.key, attention.value]

    def _attend(self, layer_index: int, qkv: Tensor, lengths: list[int]) -> Tensor:
        """Applies self-attention within each text, from `qkv` [tokens, 3, heads, size] to [tokens, heads, size]."""
        # Consecutive texts of the same length go through attention together, as a batch that needs no padding.
        group_shapes = [(len(list(group)), length) for length, group in groupby(lengths)]
        group_qkvs = qkv.split([text_count * length for text_count, length in group_shapes])

        contexts = []
        for group_shape, group_qkv in zip(group_shapes, group_qkvs, strict=True):
            # Each of the three has the shape [texts, heads, length, size].
            queries, keys, values = group_qkv.unflatten(0, group_shape).permute(2, 0, 3, 1, 4)
            context = scaled_dot_product_attention(queries, keys, values)
            contexts.append(context.transpose(1, 2).flatten(0, 1))
        return torch.cat(contexts)


class _UnpaddedDeberta(UnpaddedBert):
    """Runs a DeBERTa-v3 model on concatenated texts.

    Its disentangled attention also uses the relative position of two tokens. The projections of the relative position
    embeddings do not depend on the input, so they are computed once.
    """

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        position_embeddings = model.encoder.get_rel_embedding()
        bucket_count = len(position_embeddings)

        # For each layer, the relative positions as queries and as keys: [2, heads, size, buckets].
        self._position_tables: list[Tensor] = []
        for qkv_layer in self._qkv_layers:
            qkv = qkv_layer(position_embeddings).unflatten(1, (3, self._heads, -1))
            self._position_tables.append(qkv[:, :2].permute(1, 2, 3, 0).contiguous())

        # For each pair of a query's position and a key's, the bucket of their relative position.
        longest_input = torch.empty(1, model.config.max_position_embeddings, 1)
        relative_positions = model.encoder.get_rel_pos(longest_input)[0]
        self._buckets = (relative_positions + bucket_count // 2).clamp(0, bucket_count - 1)

    def _qkv_projections(self, attention: Any) -> list[nn.Linear]:
        return [attention.query_proj, attention.key_proj, attention.value_proj]

    def _attend(self, layer_index: int, qkv: Tensor, lengths: list[int]) -> Tensor:
        position_table = self._position_tables[layer_index]
        return torch.cat([self._attend_in_text(position_table, text_qkv) for text_qkv in qkv.split(lengths)])

    def _attend_in_text(self, position_table: Tensor, qkv: Tensor) -> Tensor:
        length = len(qkv)
        queries, keys, values = qkv.permute(1, 2, 0, 3)  # Each has the shape [heads, length, size].

        # Only the buckets that occur in a text of this length are multiplied.
        buckets = self._buckets[:length, :length]
        first_bucket = int(buckets[0, -1])
        last_bucket = int(buckets[-1, 0])
        position_queries, position_keys = position_table[..., first_bucket : last_bucket + 1]
        buckets = (buckets - first_bucket).expand(self._heads, -1, -1)

        # The scores are the sum of three terms: content to position, position to content, and content to content.
        scores = (queries @ position_keys).gather(2, buckets)
        scores.add_((position_queries.mT @ keys.mT).gather(1, buckets))
        scores.baddbmm_(queries, keys.mT)
        scores.mul_((3 * queries.shape[2]) ** -0.5)
        return (scores.softmax(2) @ values).transpose(0, 1)


def build_unpadded_encoder(model: Any) -> UnpaddedBert | None:
    """Returns an unpadded version of a standard BERT or DeBERTa-v3 model, or None for any other kind of attention."""
    if _is_standard_bert(model.config):
        return UnpaddedBert(model)
    if _is_standard_deberta_v3(model):
        return _UnpaddedDeberta(model)
    return None


def _is_standard_bert(config: Any) -> bool:
    if config.model_type != "bert" or config.is_decoder:
        return False
    return getattr(config, "position_embedding_type", "absolute") == "absolute"


def _is_standard_deberta_v3(model: Any) -> bool:
    config = model.config
    # Version 3 has the model type of version 2. It shares its attention keys, and has no convolution.
    if config.model_type != "deberta-v2" or not getattr(config, "share_att_key", False) or model.encoder.conv:
        return False
    return config.relative_attention and set(config.pos_att_type or ()) == {"c2p", "p2c"}


def _pack(ids_by_text: IdsByText) -> Tensor:
    """Concatenates the texts' ids into a tensor of the shape [1, tokens]."""
    return torch.tensor([list(chain.from_iterable(ids_by_text))])


@torch.no_grad()
def _fuse_linear_layers(layers: list[nn.Linear]) -> nn.Linear:
    """Returns one layer whose output is the concatenation of these layers' outputs."""
    out_features = sum(layer.out_features for layer in layers)
    fused = nn.Linear(layers[0].in_features, out_features, device="meta")
    fused.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
    fused.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))

    # The original weights become views of the fused weight, so that fusing takes no extra memory.
    for layer, weight_view in zip(layers, fused.weight.chunk(len(layers)), strict=True):
        layer.weight.data = weight_view
    return fused
