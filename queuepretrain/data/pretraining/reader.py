"""One source of a pretraining run: its captions, or else its labels as text, or for a teacher its images alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from queuepretrain.config.data import Data, PairDataConfig, ReadConfig
from queuepretrain.data import remote, tables
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.pretraining.uncaptioned import uncaptioned_of
from queuepretrain.data.shards.index import is_parquet
from queuepretrain.data.shards.stream import ShardStream, worth_streaming
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import SPLIT_NAMES, Source
from queuepretrain.data.sources.captions import captioned_columns, pairs_of
from queuepretrain.data.sources.labels import labelled_columns, pairs_of_labels
from queuepretrain.data.sources.recognise import open_source, part_to_score, parts_of, training_and_validation
from queuepretrain.data.sources.shards import ShardSet
from queuepretrain.data.tables.columns import EVERY_OTHER
from queuepretrain.errors import NoCaptionsError, UserError

NO_PAIRS = Pairs.of([], [])
MAX_INDEXED_SAMPLES = 50_000  # local shards with more are streamed


class Format1(NamedTuple):
    """A way in which runs of format 1 may have read their data. They knew the parts of class folders alone."""

    whole_train: bool
    whole_val: bool


@dataclass
class Reader:
    data: PairDataConfig
    skips: Skips
    format_1: Format1 | None
    lists_all: bool = False
    taught: bool = False
    stream: ShardStream | None = None

    def read(self, data: Data, config: ReadConfig, role: str) -> tuple[Pairs, Pairs | None]:
        """Captioned pairs, or labelled images with their labels as text; and the set's own validation part."""
        if not self.data.captions:
            return self._read_images(data, config, role)
        if config.label_column:
            return self._read_labelled(data, config, role)
        columns = captioned_columns(config)
        if self.format_1:
            columns = [replace(column, several=False) for column in columns]
        source = None
        try:
            with self.skips.attempt():
                source = open_source(data, config, self.skips, columns)
                used, val = self._parts(source, role)
                return self._captioned(used, columns, role), pairs_of(val) if val else None
        except NoCaptionsError as no_captions:
            if self.taught:
                return self._read_for_teacher(data, config, role, no_captions)
            # The captions may be in a column of an unusual name: labels must not stand in for them unasked.
            has_only_labels = source is not None and source.has_only_labels()
            if role != "further" and not has_only_labels:
                raise
            if role != "val" and has_only_labels:
                no_captions.args = (f"{no_captions}, or set teacher.model to learn from the images alone",)
            try:
                labelled = self._read_labelled(data, config, role)
            except UserError:
                raise no_captions from None
            if len((labelled[0] or labelled[1] or labelled[0]).texts) < 2:
                raise
            return labelled

    def _read_for_teacher(
        self, data: Data, config: ReadConfig, role: str, no_captions: NoCaptionsError
    ) -> tuple[Pairs, Pairs | None]:
        """A folder's images are taken as they are: its subfolders are as likely to be dates as classes."""
        columns = [tables.image_column(config.image_column), EVERY_OTHER]
        others = open_source(data, config, Skips(quiet=True), columns).rows().columns
        if not [name for name, cells in others.items() if any(map(_is_filled, cells)) and name not in SPLIT_NAMES]:
            return self._read_images(data, config, role)
        if role == "further":
            with suppress(UserError), self.skips.attempt():
                return self._read_labelled(data, config, role)
        raise NoCaptionsError(f"{no_captions}. To learn from the images alone, set data.captions=false")

    def _read_images(self, data: Data, config: ReadConfig, role: str) -> tuple[Pairs, Pairs | None]:
        used, val = self._parts(open_source(data, config, self.skips, [tables.image_column(config.image_column)]), role)
        return uncaptioned_of(used) if used else NO_PAIRS, uncaptioned_of(val) if val else None

    def _read_labelled(self, data: Data, config: ReadConfig, role: str) -> tuple[Pairs, Pairs | None]:
        used, val = self._parts(open_source(data, config, self.skips, labelled_columns(config)), role)
        template = self.data.label_template
        return pairs_of_labels(used, template) if used else NO_PAIRS, pairs_of_labels(val, template) if val else None

    def _parts(self, source: Source, role: str) -> tuple[Source | None, Source | None]:
        if self.format_1 and (self.format_1.whole_val if role == "val" else self.format_1.whole_train):
            self.skips.found(source.layout)
            return source, None
        if role == "val":
            return part_to_score(source), None
        with_val = role == "train" and not self.data.val and not self.format_1
        return parts_of(source, with_val) if self.lists_all and with_val else training_and_validation(source, with_val)

    def _captioned(self, source: Source | None, columns: list[tables.Column], role: str) -> Pairs:
        if source is None:
            return NO_PAIRS
        with_blank = self.taught and role != "val"
        may_stream = role == "train" and not self.lists_all
        return (self._start_stream(source, columns) if may_stream else None) or pairs_of(source, with_blank)

    def _start_stream(self, source: Source, columns: list[tables.Column]) -> Pairs | None:
        """Its first samples, if the source is streamed."""
        shards = worth_streaming(source.shards())
        if not shards:
            return None
        damage = Skips(quiet=True)
        stream = ShardStream(shards, columns, self.data.encoding, damage)
        is_near = not any(remote.is_url(shard.location) or is_parquet(shard) for shard in shards)
        if not len(stream) or (is_near and len(stream) <= MAX_INDEXED_SAMPLES):
            return None
        head = stream.head()
        if not head:
            pairs_of(ShardSet(source, shards[:1], source.reading))  # names the kinds of member
            raise NoCaptionsError(f"{source} has no image with a caption")
        self.skips.total += len(stream) + damage.count
        self.skips.add_all(list(damage.lost.items()))
        self.stream = stream
        return head


def _is_filled(cell: object) -> bool:
    return cell is not None and bool(str(cell).strip())
