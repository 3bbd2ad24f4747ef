import gc
import json
import pickle
import threading
import tracemalloc
import weakref
from itertools import islice

import numpy as np
import pytest
from ml_dtypes import bfloat16

import featstore
from featstore import CorruptError, FeatstoreError, UsageError
from featstore.loading import frame_batches
from featstore.loading.frame_order import Cuts, FrameOptions, FramePlan
from featstore.loading.lengths import repeated
from featstore.loading.shuffling import shuffled
from featstore.store.frames import StoreFrames
from samples import assert_same, damage

FRAME_BYTES = 16


def numbered(number, length):
    """Each frame tells its array and its place."""
    frames = np.arange(length, dtype=np.int32)
    return np.stack([0 * frames + number, frames, frames * number, -frames], axis=1)


def write(path, lengths, **options):
    with featstore.Writer(path, **options) as writer:
        for number, length in enumerate(lengths):
            writer.write(str(number), numbered(number, length))
    return featstore.open(writer.path)


def in_order(batches):
    frames = np.concatenate(list(batches))
    return frames[np.lexsort((frames[:, 1], frames[:, 0]))]


def all_frames(lengths):
    return np.concatenate([numbered(*pair) for pair in enumerate(lengths)])


def assert_same_batches(got, wanted):
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)


LENGTHS = {
    "equal": [50] * 40,
    "mixed": [0, 1, 700, 3, 0, 64, 65, 128, *range(20, 60)],
    "single frames": [1] * 500,
    "one": [3001],
}


@pytest.fixture
def store(path):
    return write(path, LENGTHS["mixed"], chunk_frames=32)


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("buffer_bytes", [1, 5000, 2**20])
def test_every_frame_comes_once(path, lengths, buffer_bytes):
    batches = write(path, lengths, chunk_frames=32).frame_batches(96, buffer_bytes=buffer_bytes)
    full, rest = divmod(sum(lengths), 96)
    assert [len(batch) for batch in batches] == [96] * full + [rest]
    assert len(batches) == full + 1
    assert_same(in_order(batches), all_frames(lengths))


@pytest.mark.parametrize("world_size", [2, 7])
def test_ranks_get_equally_many_frames_and_none_twice(store, world_size):
    ranks = [
        list(store.frame_batches(64, rank=rank, world_size=world_size, buffer_bytes=4000))
        for rank in range(world_size)
    ]
    assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    frames, total = in_order(batch for batches in ranks for batch in batches), sum(store.lengths)
    assert len(np.unique(frames, axis=0)) == len(frames) == total - total % world_size


def test_order_depends_on_the_seed_and_the_epoch(store):
    batches = store.frame_batches(64, seed=1, buffer_bytes=9000)
    first = list(batches)
    assert_same_batches(store.frame_batches(64, seed=1, buffer_bytes=9000), first)
    batches.set_epoch(1)
    assert_same_batches(store.frame_batches(64, seed=1, epoch=1, buffer_bytes=9000), batches)
    for other in (batches, store.frame_batches(64, seed=2, buffer_bytes=9000)):
        assert len(np.unique(np.concatenate([next(iter(other)), first[0]]), axis=0)) > 110


def test_order_is_the_same_on_every_machine(store):
    batches = list(store.frame_batches(64, buffer_bytes=9000))
    assert [batches[n][0, :2].tolist() for n in (0, 20, -1)] == [[45, 6], [5, 23], [2, 295]]


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_start_batch_gives_the_rest(path, lengths):
    store = write(path, lengths, chunk_frames=32)
    options = {"rank": 1, "world_size": 2, "buffer_bytes": 6000}
    whole = list(store.frame_batches(90, **options))
    for start in range(len(whole) + 2):
        rest = store.frame_batches(90, start_batch=start, **options)
        assert len(rest) == len(whole[start:])
        assert_same_batches(rest, whole[start:])


def test_resuming_reads_one_buffer_again(store, monkeypatch):
    frames, read = [], StoreFrames.read
    monkeypatch.setattr(
        StoreFrames, "read", lambda self, runs: frames.extend(runs.lengths) or read(self, runs)
    )
    rest = store.frame_batches(50, start_batch=45, buffer_bytes=200 * FRAME_BYTES)
    delivered = sum(map(len, rest))
    assert delivered <= sum(frames) < delivered + 200


@pytest.mark.parametrize("name", ["equal", "mixed", "one"])
@pytest.mark.parametrize(("skip", "buffer_bytes"), [(1, 2**20), (1, 3000), (32, 5000), (45, 1)])
def test_skip_leaves_out_the_first_frames_of_each_array(path, name, skip, buffer_bytes):
    store, wanted = write(path, LENGTHS[name], chunk_frames=32), all_frames(LENGTHS[name])
    batches = store.frame_batches(96, skip=skip, buffer_bytes=buffer_bytes)
    assert_same(in_order(batches), wanted[wanted[:, 1] >= skip])


def test_skip_does_not_make_runs_straddle_chunks():
    plan = FramePlan(Imagined(np.array([1000, 700, 1])), FrameOptions(64, skip=3))
    (runs,) = plan.reads(*plan.windows())
    assert runs.starts.tolist() == [3, 224, 448, 672, 896, 3, 224, 448, 672]


def test_skip_and_drop_last_work_on_packed_rows_of_samples(writer):
    rows = np.stack([numbered(number, 5) for number in range(300)])
    writer.write_many(map(str, range(300)), {"x": rows, "n": np.arange(300)})
    store = featstore.open(writer.path)
    batches = list(store.frame_batches(100, skip=2, drop_last=True, buffer_bytes=9000))
    assert_same(in_order(batch["x"] for batch in batches), rows[:, 2:].reshape(-1, 4))
    assert all((batch["n"] == batch["x"][:, 0]).all() for batch in batches)
    for options in ({"skip": 5}, {"skip": 2**70}, {"skip": 1, "fields": ["n"]}):
        with pytest.raises(UsageError, match="leaves no frames"):
            store.frame_batches(100, **options)


def test_drop_last_leaves_out_other_frames_in_each_epoch(store):
    options = {"drop_last": True, "world_size": 2, "buffer_bytes": 9000}
    epochs = [
        [b for rank in (0, 1) for b in store.frame_batches(100, epoch=epoch, rank=rank, **options)]
        for epoch in (0, 1)
    ]
    count = store.lengths.sum() // 200 * 2
    assert [list(map(len, batches)) for batches in epochs] == [[100] * count] * 2
    first, second = (np.unique(in_order(batches), axis=0) for batches in epochs)
    assert len(first) == len(second) == 100 * count and (first != second).any()
    with pytest.warns(featstore.FeatstoreWarning, match="no batch is full"):
        assert not list(store.frame_batches(10**6, drop_last=True))


def test_drop_last_may_be_none_and_a_transform_may_have_keys(store):
    def count(batch, rng):
        return len(batch.ids)

    count.keys = ("features",)  # as MONAI's transforms have
    assert next(store.batches(batch_size=2, transform=count)) == 2
    states = [store.frame_batches(9, seed=0, drop_last=one).state_dict() for one in (None, False)]
    assert states[0] == states[1]


def with_a_draw(frames, rng):
    return np.append(frames[:, 1], rng.integers(2**60))


def test_a_transform_gets_each_batch_and_draws_of_its_own(store):
    draws = []
    for options in ({}, {"epoch": 1}, {"seed": 1}, {"rank": 1, "world_size": 2}):
        changed = list(store.frame_batches(500, transform=with_a_draw, **options))
        plain = store.frame_batches(500, **options)
        assert [one[:-1].tolist() for one in changed] == [one[:, 1].tolist() for one in plain]
        draws += [one[-1] for one in changed]
    assert len(set(draws)) == len(draws)
    with pytest.raises(UsageError, match="returned None"):
        next(store.frame_batches(500, transform=lambda frames, rng: None))


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_state_resumes_after_any_batch(store, sets_epoch):
    options = {"skip": 1, "transform": with_a_draw, "buffer_bytes": 20_000}

    def steps(batches, first):
        for epoch in range(first, 2):
            if sets_epoch:
                batches.set_epoch(epoch)
            yield from ((batch, json.dumps(batches.state_dict())) for batch in batches)

    whole, states = zip(*steps(store.frame_batches(600, seed=3, **options), 0), strict=True)
    for number, state in enumerate(map(json.loads, states), 1):
        resumed = store.frame_batches(600, **options)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert_same_batches((batch for batch, _ in steps(resumed, state["epoch"])), whole[number:])


def test_a_state_loads_under_other_settings_only_between_epochs(store):
    batches = store.frame_batches(600)
    middle, *_ = [batches.state_dict() for _ in batches]
    for source, options, cause in [
        (store, {"skip": 1}, "skip was 0, not 1"),
        (store, {"world_size": 2}, "world_size was 1, not 2"),
        (store.select(sorted(store)), {}, "another store"),
    ]:
        other = source.frame_batches(600, **options)
        with pytest.raises(UsageError, match=cause):
            other.load_state_dict(middle)
        other.load_state_dict(batches.state_dict())
        assert_same_batches(other, source.frame_batches(600, epoch=1, **options))
    with pytest.raises(UsageError, match="not a state of frame batches"):
        batches.load_state_dict(featstore.BatchSampler([1], batch_size=1).state_dict())


class Imagined:
    """A store that is never read."""

    def __init__(self, lengths, chunk_frames=224, frame_bytes=1152):
        self.lengths, self.chunk_frames, self.frame_bytes = lengths, chunk_frames, frame_bytes


def arrays_in_batches(plan):
    for window in plan.windows():
        owners = window.runs.positions.repeat(window.runs.lengths)
        for hand in plan.deal(window, owners):
            yield len(hand), len(np.unique(hand))


RANDOM = np.random.default_rng(0)
CORPORA = {
    "one chunk": np.full(1500, 190),
    "several chunks": np.full(300, 1024),
    "few": np.full(40, 3000),
    "varied": RANDOM.integers(130, 250, 1500),
    "skewed": RANDOM.lognormal(4.5, 1.2, 1500).astype(int),
    "tiny and long": RANDOM.choice([1, 1000], 3000, p=[0.9, 0.1]),
}


@pytest.mark.parametrize("lengths", CORPORA.values(), ids=CORPORA)
@pytest.mark.parametrize(("megabytes", "world_size"), [(6, 1), (60, 1), (140, 1), (400, 4)])
def test_each_batch_draws_on_as_many_arrays_as_fit(lengths, megabytes, world_size):
    options = FrameOptions(1024, 0, 0, world_size - 1, world_size, 0, megabytes * 10**6)
    fitting = min(int(options.buffer_bytes / (lengths.mean() * 1152)), len(lengths))
    plan = FramePlan(Imagined(lengths), options)
    assert plan.capacity * 1152 <= options.buffer_bytes
    for size, arrays in arrays_in_batches(plan):
        assert arrays >= min(fitting, size // 4)


def test_runs_are_whole_chunks_where_the_buffer_allows():
    plan = FramePlan(Imagined(np.full(2000, 1024)), FrameOptions(4096, buffer_bytes=2**26))
    starts = [window.runs.starts for window in plan.windows()]
    assert np.count_nonzero(np.concatenate(starts) % 224) < len(starts)  # A window may cut one.


@pytest.mark.parametrize("length", [1, 3])
def test_planning_a_hundred_million_arrays_takes_little_memory(length):
    options = FrameOptions(4096, rank=length == 1, world_size=2, buffer_bytes=2**22)
    tracemalloc.start()
    plan = FramePlan(Imagined(repeated(length, 10**8), 2), options)
    assert next(arrays_in_batches(plan))[1] >= 1024
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_array_larger_than_the_buffer_is_never_held_whole(path):
    batches = write(path, [500_000]).frame_batches(4096, buffer_bytes=2**18)
    tracemalloc.start()
    assert sum(int(batch[:, 1].sum()) for batch in batches) == sum(range(500_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000 * FRAME_BYTES / 2


@pytest.mark.parametrize("count", [1, 2, 3, 5, 64, 1000, 4097])
def test_shuffled_is_a_permutation(count):
    assert sorted(shuffled("test", 0, 0, np.arange(count), count)) == list(range(count))


def test_cuts_tile_an_array():
    lengths, counts = np.full(4, 10), np.full(4, 3)
    assert Cuts(4, 4).start(lengths, counts, np.arange(4)).tolist() == [0, 4, 8, 10]
    assert Cuts(32, 3, 9).start(lengths, counts, np.arange(4)).tolist() == [0, 4, 7, 10]


def test_view_and_url(store, server, path):
    view = store.select(["7", "2"])
    wanted = np.concatenate([numbered(2, 700), numbered(7, 128)])
    assert_same(in_order(view.frame_batches(100, buffer_bytes=4000)), wanted)
    remote = featstore.open(f"{server.url}/{path.name}")
    options = {"buffer_bytes": 2**15}
    assert_same_batches(remote.frame_batches(500, **options), store.frame_batches(500, **options))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_frames_make_no_batches(path, lengths):
    batches = write(path, lengths).frame_batches(4)
    assert (len(batches), list(batches)) == (0, [])


@pytest.mark.parametrize(
    ("shape", "time_axis"), [((), 0), ((9,), 0), ((9, 0), 0), ((2, 9), 1), ((2, 9, 3), 1)]
)
def test_frames_lie_on_the_time_axis(writer, shape, time_axis):
    arrays = np.arange(5 * np.prod(shape, dtype=int)).reshape(5, *shape)
    for number, array in enumerate(arrays):
        writer.write(str(number), np.asarray(array), time_axis=time_axis)
    writer.close()
    got = np.concatenate(list(featstore.open(writer.path).frame_batches(4, buffer_bytes=100)))
    wanted = np.concatenate([np.moveaxis(np.atleast_1d(a), time_axis, 0) for a in arrays])
    assert got.shape == wanted.shape
    assert sorted(got.tolist()) == sorted(wanted.tolist())


@pytest.mark.parametrize("options", [{}, {"codec": "lossless"}, {"relative_error": 0.02}])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.float64])
def test_dtype_casts_the_same_batches(path, rng, options, dtype):
    with featstore.Writer(path, **options) as writer:
        for number in range(6):
            writer.write(str(number), rng.normal(size=(70, 8)).astype(np.float16))
    store = featstore.open(path)
    plain = list(store.frame_batches(50, buffer_bytes=4000))
    stored = np.concatenate(list(store.values()))
    assert sorted(np.concatenate(plain).tolist()) == sorted(stored.tolist())
    cast = store.frame_batches(50, buffer_bytes=4000, dtype=dtype)
    assert_same_batches(cast, [batch.astype(dtype) for batch in plain])


def with_odd_array(path, odd, count=100):
    with featstore.Writer(path, codec="lossless") as writer:
        for number in range(count):
            writer.write(str(number), odd if number == 41 else np.ones((3, 2), np.float32))
    return featstore.open(path)


def test_rare_dtype_is_kept_exactly_or_refused_by_name(tmp_path):
    fitting = with_odd_array(tmp_path / "a", np.array([[np.nan, 0.5]]), 4096)
    frames = np.concatenate(list(fitting.frame_batches(64, buffer_bytes=2000)))
    assert (frames.dtype, np.isnan(frames).sum(), np.nansum(frames)) == (np.float32, 1, 24570.5)
    store = with_odd_array(tmp_path / "b", np.array([[0.1, 0.1]]), 4096)
    with pytest.raises(UsageError, match="'41' has float64 values that would change as float32"):
        list(store.frame_batches(16))
    wide = np.concatenate(list(store.frame_batches(64, buffer_bytes=2000, dtype="float64")))
    assert sorted(wide[:, 0]) == [0.1] + [1] * 12285
    with pytest.raises(UsageError, match="'41' has the float64 value 0.1, which int64 cannot"):
        list(store.frame_batches(16, dtype="int64"))


def test_other_shape_is_refused_by_name(path):
    with pytest.raises(UsageError, match=r"'41' has frames of shape \(5,\), but others have"):
        list(with_odd_array(path, np.ones((3, 5), np.float32)).frame_batches(16))


@pytest.fixture
def samples(tmp_path):
    with featstore.Writer(tmp_path / "samples") as writer:
        for number, length in enumerate(LENGTHS["mixed"]):
            fields = {"x": numbered(number, length), "place": np.arange(length), "label": number}
            writer.write(str(number), fields | {"text": "a", "short": np.ones(2)})
    return featstore.open(writer.path)


def test_fields_stay_together_and_numbers_repeat(samples, store):
    joined = pickle.loads(pickle.dumps(featstore.join(samples, {"again": store})))
    fields = ["label", "x", "place", "again"]
    batches = list(
        joined.frame_batches(100, fields=fields, dtype={"place": "int16"}, buffer_bytes=20_000)
    )
    for batch in batches:
        assert list(batch) == fields
        assert_same(batch["label"], batch["x"][:, 0].astype(np.int64))
        assert_same(batch["place"], batch["x"][:, 1].astype(np.int16))
        assert_same(batch["again"], batch["x"])
    assert_same(in_order(batch["x"] for batch in batches), all_frames(LENGTHS["mixed"]))


def test_one_field_is_plain_and_a_number_alone_is_one_frame(samples):
    assert_same(in_order(samples.field("x").frame_batches(99)), all_frames(LENGTHS["mixed"]))
    assert sorted(next(samples.field("label").frame_batches(99))) == list(range(len(samples)))
    (batch,) = samples.frame_batches(99, fields=["label"])
    assert sorted(batch["label"]) == list(range(len(samples)))


def test_text_is_left_out_by_default(writer):
    writer.write("a", {"text": "a", "x": np.ones(3), "label": 0.5})
    writer.close()
    (batch,) = featstore.open(writer.path).frame_batches(8)
    assert {name: one.tolist() for name, one in batch.items()} == {"x": [1] * 3, "label": [0.5] * 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "sample '0', the field 'x' has 0 frames and 'short' has 2"),
        ({"fields": ["x", "text"]}, "'text' is text, which has no frames"),
        ({"fields": ["y"]}, "'y'"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
        ({"start_batch": -1}, "start_batch must be at least 0"),
        ({"buffer_bytes": "1G"}, "buffer_bytes is a whole number"),
    ],
)
def test_bad_arguments_are_refused_at_once(samples, options, message):
    with pytest.raises(FeatstoreError, match=message):
        samples.frame_batches(8, **options)


def test_packed_rows_beside_records(writer):
    writer.write_many(
        range(3000), {"x": np.stack([numbered(n, 3) for n in range(3000)]), "n": np.arange(3000)}
    )
    writer.write("long", {"x": numbered(3000, 500), "n": 3000})
    writer.close()
    batches = list(featstore.open(writer.path).frame_batches(256, buffer_bytes=40_000))
    assert all(np.array_equal(batch["n"], batch["x"][:, 0]) for batch in batches)
    assert_same(in_order(batch["x"] for batch in batches), all_frames([3] * 3000 + [500]))


@pytest.mark.parametrize("width", [63, 128, 129, 1000, 5000])
def test_frames_of_any_size_survive_the_buffer(writer, rng, width):
    frames = rng.integers(256, size=(50, width), dtype=np.uint8)
    writer.write("a", frames)
    writer.close()
    batches = featstore.open(writer.path).frame_batches(8, buffer_bytes=20 * width)
    assert sorted(np.concatenate(list(batches)).tolist()) == sorted(frames.tolist())


def test_damage_is_raised_in_the_loop(store, path):
    damage(store, "2")
    with pytest.raises(CorruptError, match="'2'"):
        list(store.frame_batches(64, buffer_bytes=4000))


def test_an_error_frees_the_buffer_without_the_collector(store, monkeypatch):
    buffers, make = [], frame_batches._Buffer
    monkeypatch.setattr(
        frame_batches, "_Buffer", lambda *it: buffers.append(weakref.ref(one := make(*it))) or one
    )
    damage(store, "2")
    gc.disable()
    try:
        with pytest.raises(CorruptError):
            list(store.frame_batches(64, buffer_bytes=4000))
        assert [buffer() for buffer in buffers] == [None]
    finally:
        gc.enable()


def test_leaving_the_loop_stops_the_thread(store):
    with store.frame_batches(8, buffer_bytes=4000) as batches:
        assert len(list(islice(batches, 3))) == 3
        next(batches)
    assert not [thread for thread in threading.enumerate() if "featstore-prefetch" in thread.name]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_torch_loader_gives_the_same_batches(samples, options):
    torch = pytest.importorskip("torch")
    from featstore.torch import frame_loader

    chosen = {"fields": ["x", "label"], "dtype": {"x": "bfloat16"}, "buffer_bytes": 30_000}
    chosen |= {"skip": 1, "drop_last": True, "transform": lambda b, rng: b | {"r": rng.random(2)}}
    loader = frame_loader(samples, 200, **chosen, **options)
    next(iter(loader))
    for epoch, start in [(0, 0), (1, 9)]:
        loader.set_epoch(epoch, start)
        batches = samples.frame_batches(200, epoch=epoch, start_batch=start, **chosen)
        assert len(loader) == len(batches)
        for got, wanted in zip(loader, batches, strict=True):
            assert got["x"].dtype == torch.bfloat16
            assert_same(got["x"].float().numpy(), wanted["x"].astype(np.float32))
            assert_same(got["label"].numpy(), wanted["label"])
            assert_same(got["r"].numpy(), wanted["r"])
