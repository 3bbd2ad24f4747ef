"""Random sequences of commands on a store, with accidents between them.

Whatever could be read before a command can be read after it, unless the command was told to drop
it. Every loss is reported until it is accepted. Running a command twice equals running it once.
Set STORE_MACHINE_SEEDS to try more seeds.
"""

import os
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import featstore
from samples import flip

KINDS = ["arrays", "samples", "rows", "rows of samples"]
NAMES = [f"id{number}" for number in range(90)]


class Machine:
    def __init__(self, folder, kind, seed):
        self.rng, self.kind, self.version = np.random.default_rng(seed), kind, 0
        self.store, self.outside = folder / "store", folder / "outside"
        self.model = {}  # the version of each id that the store should hold
        self.is_harmed = False  # by an accident, since the last time that a loss was accepted
        self.backups, self.tally = {}, Counter()
        self.extract(NAMES[:60])
        self.model = dict.fromkeys(NAMES[:60], self.version)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def some_ids(self):
        start = self.rng.integers(len(NAMES))
        return NAMES[start : start + self.pick([1, 4, 40]) : self.pick([1, 2])]

    def value(self, id):
        array = np.array([NAMES.index(id), self.version, 0, 0], np.int32)
        return {"x": array, "text": id} if "samples" in self.kind else array

    def extract(self, ids, **options):
        is_packed = "rows" in self.kind
        fn = (lambda batch: list(map(self.value, batch))) if is_packed else self.value
        options |= {"batch_size": 20} if is_packed else {}
        items = dict(zip(ids, ids, strict=True))
        return featstore.extract(items, fn, self.store, 0, archive_bytes=2500, **options)

    def write(self, path, ids, mode="x"):
        with featstore.Writer(path, mode, codec="lossless") as writer:
            if not (ids := [id for id in ids if id not in writer]):
                return ids
            values = [self.value(id) for id in ids]
            if self.kind == "rows":
                writer.write_many(ids, np.stack(values))
            elif self.kind == "rows of samples":
                writer.write_many(ids, {"x": np.stack([v["x"] for v in values]), "text": ids})
            else:
                for id, value in zip(ids, values, strict=True):
                    writer.write(id, value)
        return ids

    def archives(self):
        return sorted(self.store.glob("*.lca"))

    def files(self, folder):
        """Hidden files are locks and notes."""
        paths = (path for path in folder.rglob("*") if "/." not in f"/{path.relative_to(folder)}")
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def look(self, source=None):
        """The ids that are listed, and the versions of each that can be read."""
        try:
            stores = [featstore.open(source or self.store, allow_missing=True)]
        except featstore.DuplicateIdError:
            found = {}
            for archive in self.archives():
                for id, versions in self.look(archive).items():
                    found[id] = found.get(id, set()) | versions
            return found
        except (featstore.CorruptError, featstore.MissingFileError):
            stores = []
        return {id: self.versions(store, id) for store in stores for id in store}

    def versions(self, store, id):
        with suppress(featstore.CorruptError):
            value = store[id]
            number, version, *_ = (value["x"] if store.fields else value).tolist()
            assert NAMES[number] == id
            return {version}
        return set()

    def opens(self):
        with suppress(featstore.FeatstoreError):
            return featstore.open(self.store) is not None
        return False

    def run(self, name, command, drops=(), replaces=(), is_job=False):
        """Runs a command twice. Returns its report, or None if it was refused."""
        before, files, report = self.look(), self.files(self.store), None
        try:
            report = command()
        except featstore.FeatstoreError:
            assert self.is_harmed
            # A job that writes some of the lost ids fails only when it finds that others remain.
            assert is_job or self.files(self.store) == files
        self.tally[name, report is not None] += 1
        after, files = self.look(), self.files(self.store)
        for id, versions in before.items():
            if versions and not (report and (id in drops or id in replaces)):
                assert after.get(id, set()) & versions, f"{name} lost {id}"
        with suppress(*([] if report else [featstore.FeatstoreError])):
            command()
            assert report, "It was refused only the first time."
        assert self.look() == after
        # A replacement is written again, and a job may close a damaged archive again.
        if not (replaces or (is_job and self.is_harmed) or getattr(report, "failed", None)):
            assert self.files(self.store) == files
        return report

    def check(self):
        found = self.look()
        if not self.is_harmed:
            assert found == {id: {version} for id, version in self.model.items()}
            assert self.opens() and not featstore.verify(self.store).damaged
            return
        is_wrong = any(versions - {self.model.get(id)} for id, versions in found.items())
        if is_wrong or self.model.keys() - found.keys():
            self.tally["loss"] += 1
            assert not self.opens() and featstore.verify(self.store).damaged
        elif not all(found.values()):
            assert featstore.verify(self.store).damaged

    def note_written(self, ids):
        found = self.look()
        self.model |= {id: self.version for id in ids if self.version in found.get(id, ())}

    # Commands

    def add(self):
        ids = self.some_ids()
        if self.run("add", lambda: self.extract(ids), is_job=True):
            assert set(ids) <= self.look().keys()
        self.note_written(ids)

    def refill(self):
        ids = list(self.model)
        self.run("refill", lambda: self.extract(ids), is_job=True)
        self.note_written(ids)

    def replace(self):
        ids = self.some_ids()
        command, is_job = lambda: self.extract(ids, replace=True), not self.archives()
        if self.run("replace", command, replaces=ids, is_job=is_job):
            assert all(self.look()[id] == {self.version} for id in ids[:3])
        self.note_written(ids)

    def remove(self):
        ids = self.some_ids()
        if self.run("remove", lambda: featstore.remove(self.store, ids), drops=ids):
            assert not self.look().keys() & ids
            self.model = {id: version for id, version in self.model.items() if id not in ids}

    def compact(self):
        self.run("compact", lambda: featstore.compact(self.store))

    def index(self):
        self.run("index", lambda: featstore.index(self.store))

    def accept(self):
        """What a user does who wants a sound store again, and has no backup."""
        for archive in self.archives():
            if featstore.verify(archive).damaged:
                self.recover(archive)
        before = self.look()
        with suppress(featstore.DuplicateIdError):
            featstore.index(self.store, accept_loss=True)
        assert not featstore.compact(self.store, keep="last").failed
        after = self.look()
        assert all(after[id] & versions for id, versions in before.items() if versions)
        self.model, self.is_harmed = {id: min(versions) for id, versions in after.items()}, False

    def recover(self, archive):
        featstore.recover(archive, self.store / ".saved.lca")
        os.replace(self.store / ".saved.lca", archive)
        self.check()

    def use_writer(self):
        """Replacing an archive is no loss, and an id that two writers stored can be mended."""
        if self.is_harmed or not self.archives():
            return
        archive = self.pick(self.archives())
        own, mode = set(self.look(archive)), self.pick("aw")
        ids = self.write(archive, self.some_ids(), mode)
        others = {id: v for id, v in self.model.items() if mode == "a" or id not in own}
        self.model = others | dict.fromkeys(ids, self.version)
        if others.keys() & ids:
            with pytest.raises(featstore.DuplicateIdError, match="--keep"):
                featstore.compact(self.store)
            holders = {id: at for at in reversed(self.archives()) for id in self.look(at)}
            self.model |= {id: others[id] for id in ids if holders[id] != archive}
            self.run("keep", lambda: featstore.compact(self.store, keep="first"))

    # Accidents

    def victim(self):
        """Only an index can show a loss, and a writer leaves none."""
        if not self.is_harmed:
            featstore.index(self.store)
        self.is_harmed = True
        return self.pick(self.archives() or [None])

    def flip_bit(self):
        if (archive := self.victim()) and (status := archive.stat()).st_size:
            flip(archive, self.rng.integers(status.st_size), 1 << self.rng.integers(8))
            if self.rng.random() < 0.7:
                os.utime(archive, ns=(status.st_atime_ns, status.st_mtime_ns))

    def cut(self):
        if (archive := self.victim()) and (size := archive.stat().st_size):
            os.truncate(archive, self.rng.integers(size))

    def delete(self):
        if archive := self.victim():
            archive.unlink()

    def back_up(self):
        if not self.is_harmed:
            for archive in self.archives():
                self.backups[archive] = archive.read_bytes(), archive.stat().st_mtime_ns

    def restore(self):
        older = [
            archive
            for archive in self.archives()
            if archive in self.backups and self.backups[archive][0] != archive.read_bytes()
        ]
        if older:
            self.victim()
            data, time = self.backups[archive := self.pick(older)]
            archive.write_bytes(data)
            os.utime(archive, ns=(time, time))

    def intrude(self):
        """For a while, the store has a link to a folder, or another store inside it."""
        is_link, inner = self.rng.random() < 0.5, self.store / "inner"
        folder = self.outside if is_link else inner
        self.write(
            folder / "a", ids := [id for id in NAMES if id not in self.model][:3] or NAMES[:1]
        )
        if is_link:
            inner.symlink_to(folder)
        else:
            featstore.index(folder)
        files = self.files(self.store) | self.files(folder)
        for command in (
            lambda: featstore.remove(self.store, ids),
            lambda: featstore.compact(self.store),
            lambda: self.extract(ids, replace=True),
        ):
            with pytest.raises(featstore.FeatstoreError):
                command()
        assert self.files(self.store) | self.files(folder) == files
        shutil.rmtree(folder)
        Path(inner).unlink(missing_ok=True)


STEPS = [
    *["add", "replace", "remove", "compact", "use_writer", "back_up", "accept"] * 3,
    *["index", "refill", "flip_bit", "restore"] * 2,
    *["cut", "delete", "intrude"],
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::featstore.FeatstoreWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("STORE_MACHINE_SEEDS", "2"))))
@pytest.mark.parametrize("kind", KINDS)
def test_no_command_loses_data_and_no_loss_goes_unnoticed(tmp_path, kind, seed):
    machine = Machine(tmp_path, kind, [seed, KINDS.index(kind)])
    for _ in range(50):
        machine.version += 1
        print(step := machine.pick(STEPS))
        getattr(machine, step)()
        machine.check()
    machine.delete()
    machine.check()
    machine.accept()
    machine.check()
