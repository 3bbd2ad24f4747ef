"""Decides which tables become samples, and which numbered `.npy` files go with each."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from featstore.errors import WrongKindError
from featstore.sources.choices import Choices
from featstore.sources.context import SourceFile
from featstore.sources.parquet.embeddings import number_in


class Pairing:
    def __init__(self, files: Sequence[SourceFile], choices: Choices) -> None:
        self._tables: dict[int | None, list[SourceFile]] = {}
        for file in files:
            if file.kind == "parquet":
                self._tables.setdefault(number_in(file.stem), []).append(file)
        matrices = [
            file
            for file in (files if self._tables else ())
            if file.kind == "npy" and (choices.takes(file.name) or choices.takes(file.stem))
        ]
        self.has_matrices = bool(matrices)
        # By a table's place, the matrices that become fields of its samples.
        self.joined: dict[str, dict[str, SourceFile]] = {}
        for file in () if choices.rows else matrices:
            tables = self._best(file)
            own = self.joined.setdefault(tables[0].location.key, {}) if len(tables) == 1 else None
            if own is None or own.setdefault(_field_name(file), file) is not file:
                self.joined = {}
                break
        # One matrix with --id-column gives plain arrays.
        if (
            choices.id_column
            and not choices.columns
            and max(map(len, self.joined.values()), default=0) < 2
        ):
            self.joined = {}
        self._parts = {file.location.key for own in self.joined.values() for file in own.values()}

    def is_joined(self, matrix: SourceFile) -> bool:
        return matrix.location.key in self._parts

    def table_of(self, matrix: SourceFile) -> SourceFile:
        if len(best := self._best(matrix)) != 1:
            raise WrongKindError(
                f"{matrix.location}: {len(best)} parquet files have its number, and it needs one."
            )
        return best[0]

    def _best(self, matrix: SourceFile) -> list[SourceFile]:
        """The parquet files with the same number; of several, those whose paths are most alike."""
        ranked: dict[int, list[SourceFile]] = {}
        for other in self._tables.get(number_in(matrix.stem), ()):
            shared = set(PurePath(matrix.location.path).parents) & set(
                PurePath(other.location.path).parents
            )
            ranked.setdefault(2 * len(shared) + (other.stem == matrix.stem), []).append(other)
        return ranked.get(max(ranked, default=0), [])


def _field_name(matrix: SourceFile) -> str:
    """`img_emb` for `img_emb_0007.npy`, and for `img_emb/7.npy`."""
    name = re.sub(r"[-_.]*\d+(?:[-_]of[-_]\d+)?$", "", matrix.stem.rpartition("/")[2])
    return name or matrix.location.parent.basename
