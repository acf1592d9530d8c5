"""Host arrays and memory maps, read in slabs by a device that never holds more than a few."""

import importlib
from collections.abc import Iterable, Iterator
from typing import Any

from linreg.backends import cpu_launch
from linreg.backends.base import Backend
from linreg.backends.partitioned import PartitionedBackend, Pass
from linreg.backends.rows import Frame, Rows
from linreg.backends.trees import Array, leaves, merge_pairwise, tree_map

SLAB_BYTES = 2**27


class StreamedBackend(PartitionedBackend):
    def __init__(self, reader: Backend, *, progress: bool = False) -> None:
        super().__init__()
        self.reader, self.progress = reader, progress

    def __repr__(self) -> str:
        return f"<linreg backend {self.reader.name}, fed from the host>"

    def gram_chain(self, rows: Rows) -> int:
        return self.reader.gram_chain(rows)

    def doubled_gradient(self, rows: Rows, frame: Frame, theta: tuple[Array, Array]) -> Array:
        return self.reader.doubled_gradient(rows, frame, theta)

    def run(self, job: Pass, rows: Rows) -> Any:
        row_bytes = sum(array.nbytes for array in leaves(rows)) // rows.n
        count = -(-rows.n // max(SLAB_BYTES // row_bytes, job.least_rows or 1, 1))
        height = -(-rows.n // count)
        slabs = [rows.between(top, top + height) for top in range(0, rows.n, height)]
        with self.reader.numerics():
            results = self._results(job, self._feed(slabs))
            return merge_pairwise(job.merge, self._shown(results, len(slabs)))

    def _feed(self, slabs: list[Rows]) -> Iterable[Rows]:
        if self.reader.name == "cupy" and len(slabs) > 1:
            feed: Iterator[Rows] = importlib.import_module("linreg.backends.gpu_feed").feed(slabs)
            return feed
        if self.reader.name == "numpy":
            cpu_launch.expect(slabs[0].X.size * len(slabs))
        return (tree_map(self.reader.to_device, slab) for slab in slabs)

    def _results(self, job: Pass, slabs: Iterable[Rows]) -> Iterator[Any]:
        """A slab's result is fetched only once the next slab is on its way to the device."""
        started: list[Any] = []
        for slab in slabs:
            if started:
                yield job.finish(self.reader, started)
            started = job.start(self.reader, slab)
        yield job.finish(self.reader, started)

    def _shown(self, results: Iterator[Any], count: int) -> Iterator[Any]:
        if not self.progress:
            yield from results
            return
        from tqdm.auto import tqdm

        yield from tqdm(results, total=count, desc="reading", unit="slab")
