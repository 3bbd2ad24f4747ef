"""A store by position and by column: `select`, `column`, `to_arrow` and `sequence`."""

import pickle

import ml_dtypes
import numpy as np
import pandas
import polars
import pyarrow
import pytest
from numpy.testing import assert_array_equal, assert_equal

import featstore
from featstore import UsageError
from featstore.store.view import View

COUNT = 300
IDS = [f"id{n}" for n in range(COUNT)]
COLUMNS = {
    "vector": np.arange(COUNT * 6, dtype=np.float32).reshape(COUNT, 2, 3),
    "label": np.arange(COUNT, dtype=np.int16) % 7,
    "text": [f"é{n}" for n in range(COUNT)],
    "blob": [bytes([n % 256]) * (n % 3) for n in range(COUNT)],
}


def row(n):
    return {name: column[n] for name, column in COLUMNS.items()}


@pytest.fixture(scope="module", params=[0, 100, COUNT], ids=["rows", "mixed", "records"])
def store(request, tmp_path_factory):
    folder, records = tmp_path_factory.mktemp("table"), request.param
    with featstore.Writer(folder / "a") as writer:
        for n in range(records):
            writer.write(IDS[n], row(n))
        if records < COUNT:
            writer.write_many(IDS[records:], {k: v[records:] for k, v in COLUMNS.items()})
    return featstore.open(folder)


def store_of(folder, values, **options):
    with featstore.Writer(folder / "a", codec="lossless") as writer:
        for n, value in enumerate(values):
            writer.write(str(n), value, **options)
    return featstore.open(folder)


@pytest.mark.parametrize(
    ("chosen", "positions"),
    [
        (slice(5, None, 100), [5, 105, 205]),
        (slice(2, None, -1), [2, 1, 0]),
        ([7, -1, 7], [7, COUNT - 1]),
        (np.array([9, 3], np.uint8), [9, 3]),
        (range(2), [0, 1]),
        (np.arange(COUNT) > COUNT - 3, [COUNT - 2, COUNT - 1]),
        ([n == 4 for n in range(COUNT)], [4]),
        (pandas.Series(np.arange(COUNT) == 4), [4]),
        (polars.Series(["id8", "id1"]), [8, 1]),
        (pyarrow.array(np.arange(COUNT) == 4), [4]),
        (np.array(["id8", "id1"]), [8, 1]),
        ([], []),
    ],
)
def test_select_takes_ids_positions_a_slice_or_a_mask(store, chosen, positions):
    assert store.select(chosen).ids == [IDS[n] for n in positions]


def test_take_takes_a_slice_and_refuses_one_number(store):
    assert store.take(slice(5, 1, -2))["ids"] == IDS[5:1:-2]
    for number in (3, np.int64(3)):
        with pytest.raises(UsageError, match="positions are a list"):
            store.take(number)


def test_positions_count_within_a_view(store):
    view = store.select(slice(None, None, -1)).select(n for n in (1, 0))
    assert view.ids == IDS[-2:] and view.column("text") == COLUMNS["text"][-2:]


@pytest.mark.parametrize("chosen", [[COUNT], [True, False], [0.5], 3, np.arange(COUNT) % 2])
def test_select_refuses_what_names_no_items(store, chosen):
    with pytest.raises((IndexError, UsageError)):
        store.select(chosen)


def test_a_column_is_an_array_or_a_list(store):
    for name in ("vector", "label"):
        assert_array_equal(store.column(name), COLUMNS[name], strict=True)
    assert store.column("text") == COLUMNS["text"] and store.column("blob") == COLUMNS["blob"]
    assert_array_equal(store.field("vector").column(), COLUMNS["vector"], strict=True)
    assert len(store.select([]).column("label")) == 0 and store.select([]).column("text") == []
    for name in (None, "", "labels"):
        with pytest.raises(UsageError, match="'vector', 'label'"):
            store.column(name)


@pytest.mark.parametrize("last", [np.ones((3, 2)), np.ones((2, 3)), np.ones(2)])
def test_a_column_of_several_shapes_is_a_list(tmp_path, last):
    arrays = [np.full((2, 2), float(n)) for n in range(40)] + [last]
    column = store_of(tmp_path, arrays).column()
    assert isinstance(column, list)
    assert_equal(column, arrays)


def test_a_column_keeps_its_axes(tmp_path):
    arrays = np.arange(20 * 24.0).reshape(20, 2, 3, 4)
    assert_array_equal(store_of(tmp_path, arrays, time_axis=2).column(), arrays, strict=True)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_column_of_numbers_gets_a_dtype_that_holds_them_all(tmp_path, count):
    column = store_of(tmp_path, [{"x": x} for x in [1] * count + [0.5]]).column("x")
    assert_array_equal(column, np.array([1] * count + [0.5]), strict=True)


def test_a_column_never_rounds_a_number(tmp_path):
    numbers = [2**62 + 1] * 20 + [0.5]
    column = store_of(tmp_path, [{"x": x} for x in numbers]).column("x")
    assert [np.asarray(number).item() for number in column] == numbers


def test_arrow_has_the_ids_and_the_fields(store):
    table = store.to_arrow().read_all()
    expected = {name: getattr(v, "tolist", v.copy)() for name, v in COLUMNS.items()}
    assert table.to_pydict() == {"id": IDS} | expected
    assert table.schema.field("label").type == pyarrow.int16()
    assert store.to_arrow(["label"]).read_pandas().label.sum() == COLUMNS["label"].sum()
    assert polars.DataFrame(store.to_arrow("text"))["text"].to_list() == COLUMNS["text"]
    assert store.select([]).to_arrow().read_all().column_names == table.column_names


def test_arrow_streams_ragged_arrays_in_bounded_batches(tmp_path):
    lengths = [1] * 30 + [3000, 0] * 12
    arrays = [np.full((n, 64), n % 5, ml_dtypes.bfloat16) for n in lengths]
    batches = list(store_of(tmp_path, arrays).to_arrow())
    assert max(batch.nbytes for batch in batches) < 2**22
    column = pyarrow.Table.from_batches(batches)["array"]
    assert column.type.value_type.value_type == pyarrow.float32()
    assert [len(cell) for cell in column] == lengths and column[0].as_py() == [[1.0] * 64]


@pytest.mark.parametrize("odd", [np.ones(2, np.int8), np.ones((1, 2), np.float32) / 3])
def test_arrow_names_a_value_that_its_column_cannot_hold(tmp_path, odd):
    arrays = [np.ones((1, 2), np.int8)] * 600
    store = store_of(tmp_path, [{"id": odd if n == 1 else one} for n, one in enumerate(arrays)])
    reader = store.to_arrow()
    assert reader.schema.names == ["featstore_id", "id"]
    with pytest.raises(UsageError, match="'1', field 'id' has"):
        reader.read_all()


def test_a_sequence_gives_values_by_position(store):
    sequence = pickle.loads(pickle.dumps(store.sequence()))
    assert len(sequence) == COUNT and repr(sequence) == repr(store.sequence())
    assert repr(sequence) != repr(store.select(slice(None, None, -1)).sequence())
    assert_equal(sequence[np.int64(-1)], row(COUNT - 1))
    assert_equal(sequence[98:102], [row(n) for n in range(98, 102)])
    assert_equal(list(sequence), [row(n) for n in range(COUNT)])
    assert store.sequence(["text"])[3] == {"text": "é3"}
    cast = store.field("vector").sequence(dtype="float64")[2]
    assert_array_equal(cast, COLUMNS["vector"][2].astype(np.float64), strict=True)
    with pytest.raises(IndexError):
        sequence[COUNT]


def test_values_asks_the_index_for_the_lengths_of_only_a_few_fields(tmp_path, monkeypatch):
    samples = [{f"f{k}": np.full(2, n) for k in range(50)} for n in range(40)]
    store, asked, lengths = store_of(tmp_path, samples), set(), View.lengths
    monkeypatch.setattr(View, "lengths", lambda view, f: asked.add(f) or lengths(view, f))
    assert_equal(list(store.values()), samples)
    assert 0 < len(asked) <= 4
