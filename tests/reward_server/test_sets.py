import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.errors import StorageError
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.sets.definition import SetDefinition, name_of
from capcritic.reward_server.sets.store import DiskStore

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


def test_version_1_opens_and_keeps_its_name(tmp_path):
    name = name_of(STORED)
    (tmp_path / f"{name}.set").write_bytes(STORED)
    (tmp_path / f"{name}.json").write_text(SUMMARY.replace("NAME", name))
    store = DiskStore(tmp_path)
    assert [each.reference_set for each in store.summaries()] == [name]
    opened = SetDefinition.from_bytes(name, store.get(name))
    assert (opened.references, opened.image_vectors.tolist()) == ({"a": ["läuft"], "b": ["x", "y"]}, [[1], [2]])
    again = SetDefinition({"b": ["x", "y"], "a": ["läuft"]}, "ptb", opened.hinge, np.float32([[2], [1]]))
    assert again.to_bytes() == STORED


def test_a_released_set_loses_its_markers_and_a_new_one_may_keep_them():
    marked = STORED.replace(b'"x"', b'"<start> x <end>"')
    assert SetDefinition.from_bytes(name_of(marked), marked).references["b"] == ["x", "y"]
    kept = SetDefinition({"a": ["<start> x"], "b": ["y"]}, "ptb").to_bytes()
    assert SetDefinition.from_bytes(name_of(kept), kept).references["a"] == ["<start> x"]


def test_a_damaged_or_later_set_is_an_error():
    with pytest.raises(StorageError, match="damaged"):
        SetDefinition.from_bytes(name_of(STORED), STORED[:-4])
    later = STORED.replace(b'version":1', b'version":3')
    with pytest.raises(StorageError, match="Upgrade"):
        SetDefinition.from_bytes(name_of(later), later)


@given(st.dictionaries(st.text(), st.lists(st.text(), min_size=1, max_size=3), min_size=1, max_size=4))
def test_any_text_is_stored_whole(references):
    definition = SetDefinition(references, "unicode", RankingSettings(margin=0.5))
    stored = definition.to_bytes()
    assert SetDefinition.from_bytes(name_of(stored), stored) == definition
