"""Every reader against nginx and a real S3 server, and every writer against the latter."""

import json
import os
import shutil

import numpy as np
import pytest
import s3fs

import featstore
import featstore.lhotse
import featstore.torch
from featstore import Reader, Writer
from featstore.storage.remote.backends import Server
from recipes import cuts_with_features
from samples import (
    assert_same,
    fbank,
    on_grid,
    padded,
    run_cli,
    write_archive,
    write_audio,
    write_store,
)
from trials import servers
from trials.layouts import KEYED, LAYOUTS
from trials.processes import child

pytestmark = pytest.mark.usefixtures("lhotse_state")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not (os.getenv("FEATSTORE_TEST_S3") or any(map(shutil.which, ("weed", "moto_server")))):
        pytest.skip("there is no S3 server on the PATH; tools/test installs one")
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture
def bucket(s3, tmp_path):
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def files(s3):
    return s3fs.S3FileSystem(use_listings_cache=False, **s3)


@pytest.fixture(params=["nginx", "s3"])
def publish(request, tmp_path, tmp_path_factory):
    """Makes what is in `tmp_path` remote, and gives its URL and the options for that."""
    if request.param == "s3":
        options, url, files = map(request.getfixturevalue, ("s3", "bucket", "files"))
        yield lambda: (files.put(f"{tmp_path}/", url, recursive=True) and url, options)
    elif os.getenv("FEATSTORE_TEST_NGINX") or shutil.which("nginx"):
        with servers.nginx(tmp_path, tmp_path_factory.mktemp("nginx")) as url:
            yield lambda: (url, {})
    else:
        pytest.skip("nginx is not on the PATH; tools/test installs it")


def flags(options):
    return [f"--storage-option={name}={value}" for name, value in options.items()]


def test_stores_batches_and_the_torch_loader(tmp_path, publish):
    arrays = write_store(tmp_path / "my é store", each=9)
    run_cli("index", tmp_path / "my é store")
    url, options = publish()
    store = featstore.open(f"{url}/my é store", storage_options=options)
    assert list(store) == list(arrays) and store.attrs == {}
    sampler = featstore.BatchSampler(store.lengths, 300)
    for batch in [*store.batches(sampler), *featstore.torch.loader(store, sampler, 2)]:
        assert_same(np.asarray(batch.features), padded([arrays[id] for id in batch.ids]))
    items = [(store.info(id).path, store.info(id).key) for id in ("p2-1", "p0-0")]
    items.append((tmp_path / "my é store" / "part-0000.lca", items[1][1]))
    expected = padded([arrays[id][2:] for id in ("p2-1", "p0-0", "p0-0")])
    assert_same(featstore.read_batch(items, 2, storage_options=options)[0], expected)
    assert run_cli("verify", f"{url}/my é store", *flags(options)).exit_code == 0
    with pytest.raises(FileNotFoundError, match="404"):
        Reader(f"{url}/no.lca", storage_options=options).read("16,1")


@pytest.mark.parametrize("kind", ["lilcom_chunky", "chunked_lilcom_hdf5", "numpy_hdf5"])
def test_lhotses_files_through_lhotse(tmp_path, publish, kind):
    cuts = [c.truncate(offset=1, duration=1.5) for c in cuts_with_features(tmp_path / "f", kind)]
    expected = np.stack([cut.load_features() for cut in cuts])
    url, options = publish()
    for cut in cuts:
        cut.features.storage_path = f"{url}/{os.path.basename(cut.features.storage_path)}"
    featstore.lhotse.use_featstore_readers(storage_options=options)
    assert_same(cuts[0].load_features(), expected[0])
    if kind != "numpy_hdf5":
        assert_same(featstore.lhotse.BatchedFeatures()(cuts)[0].numpy(), expected)


@pytest.mark.parametrize("name", ["npz_file", "kaldi_FloatMatrix_binary_ark", "h5features_ends"])
def test_convert_takes_remote_sources(tmp_path, publish, name):
    case = LAYOUTS[name](tmp_path)
    url, options = publish()
    source = f"{url}/{case.sources[0].name}"
    result = run_cli(
        "convert", source, "-o", tmp_path / "s", *case.options.split(), *flags(options)
    )
    assert result.exit_code == 0, result.output
    store = featstore.open(tmp_path / "s")
    assert_same(store.read_batch(case.expected)[0], padded(list(KEYED.values())))


def test_a_bucket_is_listed_globbed_and_indexed(tmp_path, s3, bucket, files):
    ids = list(write_store(tmp_path))
    files.put(f"{tmp_path}/", bucket, recursive=True)
    assert list(featstore.open(bucket, storage_options=s3)) == ids
    assert list(featstore.open(f"{bucket}/*[12].lca", storage_options=s3)) == ids[5:]
    assert run_cli("index", bucket, *flags(s3)).exit_code == 0
    assert files.exists(f"{bucket}/featstore.index")


def test_a_real_server_accepts_a_reused_signature(s3, bucket, monkeypatch):
    from aiobotocore.httpsession import AIOHTTPSession

    arrays = {str(n): on_grid(fbank(50, seed=n)) for n in range(4)}
    keys = write_archive(f"{bucket}/é +%41", arrays, storage_options=s3)
    reader = Reader(f"{bucket}/é +%41.lca", storage_options=s3)
    reader.read(keys["0"])
    monkeypatch.delattr(AIOHTTPSession, "send")  # botocore can no longer send anything itself.
    for id, key in keys.items():
        assert_same(reader.read(key), arrays[id])


def test_wrong_credentials_are_forbidden(s3, bucket):
    if not shutil.which("weed"):
        pytest.skip("moto takes any credentials")
    with pytest.raises(PermissionError, match="403"):
        Reader(f"{bucket}/a.lca", storage_options=s3 | {"secret": "wrong"}).read("16,1")


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_an_archive_appears_whole_on_a_clean_close_or_not_at_all(request, scheme, tmp_path):
    options = request.getfixturevalue("s3") if scheme == "s3" else {}
    url = f"{scheme}://bucket/{tmp_path.name}/a"

    def read(key):
        return Reader(f"{url}.lca", storage_options=options).read(key)

    with pytest.raises(KeyboardInterrupt), Writer(url, storage_options=options) as writer:
        writer.write("a", fbank(9))
        raise KeyboardInterrupt
    with Writer(url, "a", storage_options=options) as writer:
        key = writer.write("a", fbank(700))
        with pytest.raises(FileNotFoundError):
            read(key)
    for mode in "xa":
        with pytest.raises(FileExistsError):
            Writer(url, mode, storage_options=options)
    with pytest.raises(ZeroDivisionError), Writer(url, "w", storage_options=options) as writer:
        writer.write("b", [1 // 1])
        raise ZeroDivisionError
    assert_same(read(key), on_grid(fbank(700)))
    with Writer(url, "w", storage_options=options) as writer:
        key = writer.write("b", [2])
    assert read(key).tolist() == [2]
    assert list(featstore.open(url.removesuffix("/a"), storage_options=options)) == ["b"]


def test_of_two_writers_the_second_to_close_is_refused_by_the_server(s3, bucket, monkeypatch):
    writers = [Writer(f"{bucket}/a", storage_options=s3) for _ in range(2)]
    for number, writer in enumerate(writers):
        writer.write(str(number), [number])
    writers[0].close()
    monkeypatch.setattr(Server, "exists", lambda *_: False)  # as in a close race
    with pytest.raises(FileExistsError):
        writers[1].close()
    assert list(featstore.open(f"{bucket}/a.lca", storage_options=s3)) == ["0"]


def test_http_is_read_only(server):
    with pytest.raises(featstore.UsageError, match="read-only"):
        Writer(f"{server.url}/a")
    with pytest.raises(featstore.UsageError, match="read-only"):
        featstore.extract([], fbank, server.url)


def test_extract_survives_a_dead_worker_and_resumes_by_adding_archives(s3, bucket, files):
    def dying(frames):
        return os.kill(os.getpid(), 9) if frames == 14 else fbank(frames)

    items = [(str(n), n) for n in range(10, 30)]
    report = featstore.extract(items, dying, bucket, 2, storage_options=s3, archive_bytes=5000)
    assert (report.written, [failure.id for failure in report.failed]) == (19, ["14"])
    before = {name: files.cat(name) for name in files.glob(f"{bucket}/*.lca")}
    files.rm(f"{bucket}/featstore.index")
    assert featstore.extract(items, fbank, bucket, storage_options=s3).written == 1
    assert all(files.cat(name) == data for name, data in before.items()) and len(before) > 3
    store = featstore.open(bucket, storage_options=s3)
    for id, frames in items:
        assert_same(store[id], on_grid(fbank(frames)))
    assert not any(servers.SECRET.encode() in files.cat(name) for name in files.find(bucket))


def test_the_commands_write_to_a_bucket(tmp_path, s3, bucket, files):
    import lhotse

    cuts = cuts_with_features(tmp_path / "f", "lilcom_chunky")
    lhotse.CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    assert (
        run_cli("convert", tmp_path / "cuts.jsonl", "-o", f"{bucket}/s", *flags(s3)).exit_code == 0
    )
    featstore.lhotse.use_featstore_readers(storage_options=s3)
    new = lhotse.MonoCut.from_dict(json.loads(files.cat(f"{bucket}/s/cuts.jsonl").splitlines()[0]))
    assert_same(new.load_features(), cuts[0].load_features())

    files.put(str(write_audio(tmp_path / "a.wav", 8000)), f"{bucket}/audio/a.wav")
    assert run_cli("extract", f"{bucket}/audio", "-o", f"{bucket}/e", *flags(s3)).exit_code == 0
    assert featstore.open(f"{bucket}/e", storage_options=s3)["a"].shape == (50, 80)


OLD, NEW = on_grid(fbank(700, 8, 1)), on_grid(fbank(700, 8, 2))


@pytest.fixture(scope="module")
def versioned(s3, tmp_path_factory):
    """Options, the URL of an archive's older version, and the key of its array there."""
    folder, keys, versions = tmp_path_factory.mktemp("versions"), [], []
    files = s3fs.S3FileSystem(skip_instance_cache=True, **s3)
    files.mkdir("versions")
    files.make_bucket_versioned("versions")
    for number, values in enumerate([OLD, NEW]):
        keys.append(write_archive(folder / str(number), {"a": values})["a"])
        body = (folder / f"{number}.lca").read_bytes()
        reply = files.call_s3("put_object", Bucket="versions", Key="s/a.lca", Body=body)
        versions.append(reply["VersionId"])
    files.pipe("versions/s/featstore.json", b'{"attrs": {"bins": 8}}')
    return s3, f"s3://versions/s/a.lca?versionId={versions[0]}", keys[0]


def test_a_url_with_a_version_reads_that_version(versioned, tmp_path):
    options, url, key = versioned
    for _ in range(2):  # The second read replays a signed request.
        assert_same(featstore.Reader(url, storage_options=options).read(key, 600), OLD[600:])
    assert_same(featstore.open(url.partition("?")[0], storage_options=options)["a"], NEW)
    for source in (url, [url]):
        store = featstore.open(source, storage_options=options)
        assert_same(store["a"], OLD)
        assert (store.info("a").path, store.attrs) == (url, {"bins": 8})
    assert not featstore.convert(url, tmp_path / "copy", storage_options=options).failed
    assert_same(featstore.open(tmp_path / "copy")["a"], OLD)
    assert key in run_cli("ls", url, *flags(options)).stdout
    assert run_cli("verify", url, *flags(options)).exit_code == 0


def test_so_does_a_chained_url(versioned, tmp_path):
    options, url, _ = versioned
    chained = {"s3": options, "simplecache": {"cache_storage": str(tmp_path)}}
    reader = featstore.Reader(f"simplecache::{url}", storage_options=chained)
    assert_same(reader.read(versioned[2]), OLD)


@pytest.mark.parametrize("version", ["1", ""])
def test_a_version_that_does_not_exist_is_an_error(versioned, version):
    options, url, _ = versioned
    with pytest.raises(featstore.FeatstoreError, match="versionId"):
        featstore.open(f"{url.partition('=')[0]}={version}", storage_options=options)


def test_a_version_cannot_be_written(versioned):
    options, url, _ = versioned
    with pytest.raises(featstore.UsageError, match="read-only"):
        featstore.Writer(url, "w", storage_options=options)


def test_a_server_that_ignores_the_version_is_not_believed(tmp_path, server):
    write_archive(tmp_path / "bucket" / "a", {"a": NEW})
    options = servers.s3_options(server.url)
    assert_same(featstore.open("s3://bucket/a.lca", storage_options=options)["a"], NEW)
    with pytest.raises(featstore.MissingFileError, match="another version"):
        featstore.open("s3://bucket/a.lca?versionId=1", storage_options=options)


def test_a_job_of_outputs_resumes_in_a_bucket_after_losing_an_archive(s3, bucket, files):
    def run():
        called = []

        def fn(n):
            called.append(n)
            return [featstore.Output(f"{n}-{part}", {"x": [n]}) for part in range(n)]

        items = {str(n): n for n in range(5)}
        featstore.extract(items, fn, bucket, 0, archive_bytes=1000, storage_options=s3)
        assert len(featstore.open(bucket, storage_options=s3)) == 10
        return called

    assert (run(), run()) == ([0, 1, 2, 3, 4], [])
    files.rm([max(files.glob(f"{bucket}/*.lca")), f"{bucket}/featstore.index"])
    assert (run()[-1:], run()) == ([4], [])


def test_processes_set_a_buckets_attributes_at_once(s3, bucket):
    def write(n):
        featstore.Writer(f"{bucket}/{n}", store_attrs={f"w{n}": n}, storage_options=s3).close()

    for writer in [child(write, n) for n in range(5)]:
        writer.join()
    assert featstore.open(bucket, storage_options=s3).attrs == {f"w{n}": n for n in range(5)}
