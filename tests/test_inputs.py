"""What a caller hands to a writer is kept as it is, or refused."""

from collections import deque

import numpy as np
import pandas
import polars
import pyarrow
import pytest
import scipy.sparse

import featstore
from featstore import UsageError, Writer
from samples import assert_same, write_archive

LARGE = 2**60 + 1


def write_many(folder, ids, rows):
    with Writer(folder / "a") as writer:
        writer.write_many(ids, rows)
    return featstore.open(folder)


def extract(folder, ids, rows):
    items = [(id, id) for id in ids]
    report = featstore.extract(items, lambda _: rows, folder, 0, batch_size=len(ids))
    assert not report.failed
    return featstore.open(folder)


@pytest.mark.parametrize(
    "value",
    [
        [LARGE, 0.5],
        [[1, 2], [np.int64(LARGE), 1j]],
        (2**63 + 1, -1),
        [np.array([LARGE]), np.array([0.5], "f4")],
        [[np.array([2**63 + 1], "u8")], [np.array([-1])]],
        deque([LARGE, 0.5]),
        [[0.5], pandas.Series([LARGE])],
    ],
    ids=range(7),
)
def test_numbers_that_fit_no_one_dtype_are_refused(writer, value):
    for write in (writer.write, lambda id, v: writer.write(id, {"x": v})):
        with pytest.raises(UsageError, match="fit no one dtype"):
            write("a", value)
    with pytest.raises(UsageError, match="fit no one dtype"):
        writer.write_pieces("a", [value])
    with pytest.raises(UsageError, match="'b'.*fit no one dtype"):
        writer.write_many(["a", "b"], [[1, 2], value])
    assert "a" not in writer


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (pandas.DataFrame({"a": [LARGE, 1]}), "names and types"),
        (pyarrow.array([LARGE, None]), "nulls"),
        (np.ma.array([1.0, 2], mask=[0, 1]), "mask"),
    ],
    ids=range(3),
)
def test_a_list_hides_nothing_that_is_refused_alone(writer, value, cause):
    with pytest.raises(UsageError, match=cause):
        writer.write("a", [[[1.0, 2]], [value]])


def test_a_list_that_holds_itself_is_refused(writer):
    (endless := []).append(endless)
    with pytest.raises(UsageError, match="nested over the limit"):
        writer.write("a", endless)


def test_large_numbers_that_a_float_holds_are_kept(writer, reader):
    assert reader.read(writer.write("a", [2**60, 1e300, 0.5])).tolist() == [2**60, 1e300, 0.5]


@pytest.mark.parametrize("store", [write_many, extract])
@pytest.mark.parametrize("rows", [[[LARGE, 3], [0.5, 1.5]], [[True], [2]], [LARGE, 0.5]])
def test_each_row_keeps_the_dtype_that_it_has_alone(tmp_path, store, rows):
    stored = store(tmp_path, ["a", "b"], rows)
    for id, row in zip("ab", rows, strict=True):
        assert_same(stored[id], np.array(row))


COLUMNS = {
    "count": [LARGE + n for n in range(100)],
    "price": [n / 7 for n in range(100)],
    "name": [f"é{n}" for n in range(100)],
    "vector": [[n / 3, 1.5] for n in range(100)],
}
TABLES = [pandas.DataFrame, polars.DataFrame, pyarrow.table, pyarrow.record_batch]


@pytest.mark.parametrize("store", [write_many, extract])
@pytest.mark.parametrize("table", TABLES)
def test_a_tables_columns_become_exact_fields(tmp_path, store, table):
    sample = store(tmp_path, list(map(str, range(100))), table(COLUMNS))["8"]
    assert list(sample) == list(COLUMNS)
    assert [np.asarray(value).tolist() for value in sample.values()] == [
        column[8] for column in COLUMNS.values()
    ]


def test_the_rows_of_a_dataframe_are_taken_by_position(tmp_path):
    frame = pandas.DataFrame({"n": [5, 6, 7]}, index=[2, 0, 1])
    store = write_many(tmp_path, range(3), {"n": frame["n"]})
    assert [store[id]["n"] for id in store] == [5, 6, 7]


@pytest.mark.parametrize("table", TABLES)
def test_a_table_is_not_one_array(writer, table):
    for value in (table(COLUMNS), {"x": table(COLUMNS)}):
        with pytest.raises(UsageError, match="names and types of its columns"):
            writer.write("a", value)


def test_a_table_whose_columns_have_no_names_is_refused(writer):
    with pytest.raises(UsageError, match="a name of its own"):
        writer.write_many(range(3), pandas.DataFrame(np.eye(3)))


@pytest.mark.parametrize(
    "column",
    [
        pyarrow.array([LARGE, None]),
        pyarrow.chunked_array([[[LARGE]], [[None]]], pyarrow.list_(pyarrow.int64())),
        polars.Series([LARGE, None]),
        polars.Series([[LARGE], [None]]),
        pandas.Series([LARGE, None], dtype="Int64"),
    ],
    ids=range(5),
)
def test_nulls_are_refused(writer, column):
    with pytest.raises(UsageError, match="nulls"):
        writer.write("a", column)
    with pytest.raises(UsageError, match="field 'n'.*nulls"):
        writer.write_many(range(2), {"n": column})


def test_an_arrow_tensor_is_not_flattened(writer):
    column = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4)))
    with pytest.raises(UsageError, match="fixed_shape_tensor"):
        writer.write_many(range(2), {"x": column})


@pytest.mark.parametrize("sparse", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
@pytest.mark.parametrize("store", [write_many, extract])
def test_a_sparse_matrix_is_stored_dense(tmp_path, store, sparse):
    dense, ids = np.eye(20, dtype="i4") * 3, list(map(str, range(20)))
    assert_same(store(tmp_path / "a", ids, sparse(dense))["4"], dense[4])
    assert_same(store(tmp_path / "b", ids, {"counts": sparse(dense)})["4"]["counts"], dense[4])
    write_archive(tmp_path / "c", {"x": sparse(dense)})
    assert_same(featstore.open(tmp_path / "c.lca")["x"], dense)


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 has no such ranks")
def test_rows_past_the_limit_on_rank_are_refused(writer, reader):
    with pytest.raises(UsageError, match="rank of 33"):
        writer.write_many(["a"], np.ones((1,) * 34))
    assert reader.read(writer.write_many(["a"], np.ones((1,) * 33))[0]).ndim == 32


@pytest.mark.parametrize("as_field", [False, True])
def test_a_tuple_of_layers_is_not_taken_for_the_items(tmp_path, writer, as_field):
    def hidden_states(sources):
        layers = (np.stack([np.full((5, 8), source) for source in sources]),) * 4
        return {"hidden": layers} if as_field else layers

    items = [(str(number), number) for number in range(8)]
    report = featstore.extract(items, hidden_states, tmp_path / "store", 0, batch_size=4)
    assert (report.written, len(report.failed)) == (0, 8)
    with pytest.raises(UsageError, match="a model's layers"):
        writer.write_many(range(4), hidden_states(range(4)))


def test_a_tuple_of_the_items_own_arrays_is_stored(tmp_path):
    def unbind(sources):
        return tuple(np.full((4, 2), source) for source in sources)

    items = [(str(number), number) for number in range(7)]
    assert featstore.extract(items, unbind, tmp_path, 0, batch_size=4).written == 7
    assert [int(array.max()) for array in featstore.open(tmp_path).values()] == list(range(7))


@pytest.mark.parametrize("mode", ["x", "a", "w"])
def test_a_writer_refuses_the_path_of_a_store(tmp_path, mode):
    write_archive(tmp_path / "cache" / "0", {"a": np.arange(3)})
    with pytest.raises(UsageError, match="a folder of archives"):
        Writer(tmp_path / "cache", mode)
    assert not (tmp_path / "cache.lca").exists()
    Writer(tmp_path / "cache.lca", mode).close()


@pytest.mark.parametrize("ids", [range(0, 10**30, 2), range(10**17), range(10**30, 0, -1)])
def test_a_huge_range_of_ids_is_refused_at_once(writer, ids):
    for rows in (np.ones((3, 2)), {"x": [1, 2, 3]}):
        with pytest.raises(UsageError, match="it has 3 rows for"):
            writer.write_many(ids, rows)
    with pytest.raises(UsageError):
        writer.write_many(ids, {})


def test_a_range_with_a_step_gives_its_own_ids(tmp_path):
    assert list(write_many(tmp_path, range(7, 0, -3), [1, 2, 3])) == ["7", "4", "1"]


def test_a_huge_crop_is_refused(tmp_path):
    store = write_many(tmp_path, range(3), np.ones((3, 2)))
    with pytest.raises(UsageError, match="crop must be"):
        store.take([0], crop=10**30)
