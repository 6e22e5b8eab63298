"""Reads the segments of a match from the disk into a sequence's KV."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from omlx.core.cache import files, rows
from omlx.core.cache.disk import DiskTier
from omlx.core.cache.files import Entry
from omlx.core.cache.index import Match
from omlx.core.cache.keys import BLOCK, READ_AHEAD
from omlx.core.cache.kv import KV
from omlx.core.devices.buffers import Bytes, host_bytes, read_buffer
from omlx.core.devices.cpu import blas


class _Span(NamedTuple):
    """A segment, with the range of its own rows that is wanted."""

    entry: Entry
    first: int
    last: int


def read(disk: DiskTier, match: Match, kv: KV, end: int) -> Iterator[None]:
    """Append the tokens up to `end`, yielding between files. The KV must have room for them. Raises Unreadable."""
    ends = [*(entry.start for entry in match.segments[1:]), match.length]
    spans = [
        _Span(entry, max(entry.start, kv.length) - entry.start, min(last, end) - entry.start)
        for entry, last in zip(match.segments, ends, strict=False)
        if max(entry.start, kv.length) < min(last, end)
    ]
    if spans:
        yield from (_read_in_place if kv.layout.is_on_host else _read_through_buffers)(disk, spans, kv)


def _read_through_buffers(disk: DiskTier, spans: Sequence[_Span], kv: KV) -> Iterator[None]:
    """The readers fill a few buffers in rotation, from which the device takes the rows."""
    width, num_tokens = kv.layout.token_bytes, sum(span.last - span.first for span in spans)
    depth = min(READ_AHEAD, len(spans), num_tokens // BLOCK + 1)
    buffers, fillers = zip(*(read_buffer(BLOCK * width) for _ in range(depth)), strict=True)

    def fetch(number: int, path: Path) -> None:
        fillers[number % depth](functools.partial(files.read, path))

    def take(number: int, _: object) -> None:
        _, first, last = spans[number]
        kv.import_rows(buffers[number % depth][first * width : last * width], last - first)

    yield from disk.read([span.entry for span in spans], fetch, take, depth, BLOCK * width)


def _read_in_place(disk: DiskTier, spans: Sequence[_Span], kv: KV) -> Iterator[None]:
    """The readers write the rows into the KV itself, one reader to a core. Rows count once their file is verified."""
    columns, num_shared = list(map(host_bytes, kv.tail_buffers())), kv.num_shared
    depth = min(READ_AHEAD, blas.num_threads())

    def fetch(number: int, path: Path) -> None:
        entry, first, last = spans[number]
        start = entry.start - num_shared
        _place(path, first, [column[:, :, start + first : start + last] for column in columns])

    def take(number: int, _: object) -> None:
        kv.count_rows(spans[number].last - spans[number].first)

    yield from disk.read([span.entry for span in spans], fetch, take, depth, kv.own_bytes // depth)


def _place(path: Path, first: int, targets: Sequence[Bytes]) -> None:
    """Fill some columns with a file's rows from `first` on, a tile at a time."""
    last = first + targets[0].shape[2]
    tile = np.empty((rows.TILE, sum(target[:, :, 0].size for target in targets)), np.uint8)
    sources = rows.columns_in(tile, targets)

    def copy_tile(offset: int) -> None:
        row = offset // tile.shape[1]
        if (low := max(row, first)) < (high := min(row + rows.TILE, last)):
            for target, source in zip(targets, sources, strict=True):
                target[:, :, low - first : high - first] = source[:, :, low - row : high - row]

    try:
        files.read(path, tile.reshape(-1), copy_tile)
    except (files.CorruptFile, OSError):
        # A kernel may read past the last token and weigh it by zero, which would not hide a NaN.
        for target in targets:
            target.fill(0)
        raise
