import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.reward_server.sets.packed import IdIndex, PackedList

ids = st.text("a0\0 é\ud800", max_size=3)


@given(st.lists(ids, min_size=1, unique=True), st.lists(ids))
def test_it_answers_as_a_list_does(known, asked):
    image_ids = IdIndex(known)
    assert (list(PackedList(known, str)), len(PackedList(known, str))) == (known, len(known))
    found = [each for each in asked if each in known]
    assert image_ids.image_numbers(found).tolist() == [*map(known.index, found)]
    if found != asked:
        with pytest.raises(KeyError) as raised:
            image_ids.image_numbers(asked)
        assert raised.value.args == (next(each for each in asked if each not in known),)
