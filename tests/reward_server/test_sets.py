import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.errors import StorageError
from capcritic.reward_server.rewards.registry import BUILT_IN, per_set_settings
from capcritic.reward_server.rewards.settings import with_settings
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.store import DiskStore
from capcritic.reward_server.sets.stored_form import content_hash_name, from_bytes, to_bytes

# Format version 1, as users have it on their disks and in their Redis.
STORED = (
    b'{"format_version":1,"hinge":{"bank":128,"margin":0.2,"sample":2000,"seed":0,"unpaired":"mean",'
    b'"variant":"similarity"},"ranked_as":null,"references":{"a":["l\\u00e4uft"],"b":["x","y"]},"tokenizer":"ptb"}\n'
    b"\x00\x00\x80?\x00\x00\x00@"
)
SUMMARY = (
    '{"format_version":1,"reference_set":"NAME","tokenizer":"ptb","images":2,"references":3,"references_per_image":'
    '{"min":1,"median":1.5,"mean":1.5,"max":2},"words_per_reference":{"min":1,"median":1.0,"mean":1.0,"max":1},'
    '"image_vector_size":1,"hinge":{"variant":"similarity"},"ranked_as":null,"stored_bytes":212,'
    '"example_ids":["a","b"],"warnings":[]}'
)


def by_id(data):
    return dict(zip(data.ids, data.references, strict=True))


def test_version_1_opens_and_keeps_its_name(tmp_path):
    name = content_hash_name(STORED)
    (tmp_path / f"{name}.set").write_bytes(STORED)
    (tmp_path / f"{name}.json").write_text(SUMMARY.replace("NAME", name))
    store = DiskStore(tmp_path)
    assert [each.reference_set for each in store.summaries()] == [name]
    opened = from_bytes(name, store.get(name))
    assert (by_id(opened), opened.image_vectors.tolist()) == ({"a": ["läuft"], "b": ["x", "y"]}, [[1], [2]])
    as_released = {"variant": "similarity", "margin": 0.2, "unpaired": "mean", "bank": 128}
    similarity = with_settings(BUILT_IN["hinge"], as_released, "hinge")
    again = CaptionSet.from_references(
        {"b": ["x", "y"], "a": ["läuft"]},
        "ptb",
        settings=per_set_settings({"hinge": similarity}),
        image_vectors=np.float32([[2], [1]]),
    )
    assert to_bytes(again) == STORED


def test_a_released_set_loses_its_markers_and_a_new_one_may_keep_them():
    marked = STORED.replace(b'"x"', b'"<start> x <end>"')
    assert from_bytes(content_hash_name(marked), marked).references[1] == ["x", "y"]
    kept = to_bytes(CaptionSet.from_references({"a": ["<start> x"], "b": ["y"]}, "ptb"))
    assert from_bytes(content_hash_name(kept), kept).references[0] == ["<start> x"]


def test_a_damaged_or_later_set_is_an_error():
    with pytest.raises(StorageError, match="damaged"):
        from_bytes(content_hash_name(STORED), STORED[:-4])
    later = STORED.replace(b'version":1', b'version":4')
    with pytest.raises(StorageError, match="Upgrade"):
        from_bytes(content_hash_name(later), later)


def test_only_a_set_with_columns_is_of_version_3():
    references = {"b": ["x"], "a": ["y"]}
    stored = to_bytes(CaptionSet.from_references(references, columns={"tags": [["dog"], None]}))
    opened = from_bytes(content_hash_name(stored), stored)
    assert dict(zip(opened.ids, opened.columns["tags"], strict=True)) == {"a": None, "b": ["dog"]}
    assert b'"format_version":3' in stored and b'"format_version":1' in to_bytes(CaptionSet.from_references(references))


@given(st.dictionaries(st.text(), st.lists(st.text(), min_size=1, max_size=3), min_size=1, max_size=4))
def test_any_text_is_stored_whole(references):
    stored = to_bytes(CaptionSet.from_references(references, "unicode", settings={"hinge": {"margin": 0.5}}))
    opened = from_bytes(content_hash_name(stored), stored)
    assert (by_id(opened), opened.tokenizer, opened.settings) == (references, "unicode", {"hinge": {"margin": 0.5}})
