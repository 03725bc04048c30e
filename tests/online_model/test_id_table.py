import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick_online_model.data.id_table import IdTable

NAMES = st.lists(st.text(st.sampled_from("ab\0é\ud83d\ude00😀"), max_size=3), max_size=30)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(NAMES, max_size=4), NAMES, st.booleans())
def test_table_matches_dict_across_appends_and_reloads(batches, queries, is_read_only):
    table, expected = IdTable(), {}
    for names in batches:
        table.find_indices(queries)
        assert table.add_names(names).tolist() == [expected.setdefault(name, len(expected)) for name in names]
        assert table.find_indices(queries).tolist() == [expected.get(name, -1) for name in queries]
        state = {name: array.copy() for name, array in table.get_state_dict().items()}
        for array in state.values():
            array.flags.writeable = not is_read_only
        table = IdTable.from_state_dict(state)
    assert list(table) == table[:] == table.get_names(np.arange(len(table))) == list(expected)
    assert dict(table.indices) == expected
    assert table.find_indices(IdTable(queries)).tolist() == [expected.get(name, -1) for name in queries]
