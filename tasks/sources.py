"""A seqio source over files that Python reads, each fetched only when its turn comes."""

import abc
import random
from collections.abc import Iterator, Sequence
from typing import Any

import seqio
import tensorflow as tf

_TEXT = tf.TensorSpec([], tf.string)


class FileSource(seqio.DataSource):
    """Gives rows of strings: "inputs" and "targets", or for plain text only "targets"."""

    supports_arbitrary_sharding = False

    def __init__(self, splits: Sequence[str], fields: Sequence[str]) -> None:
        super().__init__(splits)
        self._fields = fields

    @abc.abstractmethod
    def list_shards(self, split: str) -> Sequence[str]: ...

    @abc.abstractmethod
    def rows(self, shard: str) -> Iterator[Sequence[str]]: ...

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        shards = list(self.list_shards(split))
        if shard_info:
            shards = shards[shard_info.index :: shard_info.num_shards]
        if shuffle:
            random.Random(seed).shuffle(shards)

        def rows() -> Iterator[dict[str, str]]:
            return (
                dict(zip(self._fields, row, strict=False)) for shard in shards for row in self.rows(shard)
            )

        return tf.data.Dataset.from_generator(rows, output_signature=dict.fromkeys(self._fields, _TEXT))
