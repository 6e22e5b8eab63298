"""A SQLite index of the tree of cache files. The index can always be rebuilt from the files."""

import bisect
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import orjson

from omlx.core.cache.counts import Counts
from omlx.core.cache.files import Entry
from omlx.core.cache.keys import (
    BLOCK,
    EXCERPT_TOKENS,
    CacheNamespace,
    Chain,
    Tokens,
    as_tokens,
    block_start,
    common_prefix,
)
from omlx.core.cache.labels import ConversationLabel

SCHEMA = """
CREATE TABLE entries (
    name TEXT PRIMARY KEY, anchor TEXT, tokens BLOB, start INT, end INT, kind TEXT, parent TEXT,
    root TEXT, topic TEXT, title TEXT, size INT, used REAL);
CREATE INDEX by_tokens ON entries (anchor, tokens) WHERE kind = 'kv';
CREATE INDEX by_parent ON entries (parent, kind != 'kv', start);
CREATE INDEX by_use ON entries (used, end DESC);
CREATE TABLE origins (root TEXT PRIMARY KEY, origin TEXT);
CREATE TABLE counts (model TEXT PRIMARY KEY, counts TEXT);
CREATE TABLE total (size INT, files INT);
INSERT INTO total VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE total SET size = size + new.size, files = files + 1; END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN UPDATE total SET size = size - old.size, files = files - 1; END;
"""
_SELECT = "SELECT anchor, tokens, start, end, kind, parent FROM entries"


@dataclass(frozen=True)
class Match:
    """The longest stored prefix of a prompt.

    `segments` hold the prompt's first `length` tokens, in order, and `checkpoints` are those within the prefix, by
    position. `following` are the first few stored tokens after the prefix, where a cached prompt went on differently.
    """

    length: int = 0
    segments: list[Entry] = field(default_factory=list)
    checkpoints: dict[int, Entry] = field(default_factory=dict)
    following: Tokens = field(default_factory=as_tokens)


@dataclass(frozen=True)
class IndexRecord:
    """An entry's row in the index, as the maintenance commands need it. `used` is the time of its last use."""

    name: str
    parent: str
    kind: str
    end: int
    root: str
    conversation: str
    title: str
    size: int
    used: float
    num_token_bytes: int


class Index:
    """Queries over one connection. The queries that serve a request take the same time at any size of cache."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        """Run the block as a transaction. A write transaction excludes all other writers, in every process.

        A walk up the tree needs a read transaction, or a tail that is removed meanwhile would hide its ancestors.
        """
        self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        with self.db:
            yield

    def tip(self, chain: Chain) -> tuple[int, Entry | None]:
        """Return how many of the chain's tokens are stored, and the segment that holds the last of those."""
        with self.transaction(write=False):
            return self._tip(chain)

    def match(self, chain: Chain) -> Match:
        """Return the longest stored prefix. Each row is checked against the chain, which rules out a false hit."""
        with self.transaction(write=False):
            return self._match(chain)

    def get(self, name: str) -> Entry | None:
        row = self.db.execute(f"{_SELECT} WHERE name = ?", (name,)).fetchone()
        return Entry(*row) if row else None

    def add(self, entry: Entry, namespace: CacheNamespace, label: ConversationLabel, size: int, used: float) -> None:
        row = (entry.name, entry.anchor, entry.tokens, entry.start, entry.end, entry.kind, entry.parent)
        self.db.execute(
            "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, namespace.root, label.id, label.title, size, used),
        )
        self.add_namespace(namespace)

    def add_namespace(self, namespace: CacheNamespace) -> None:
        self.db.execute("INSERT OR REPLACE INTO origins VALUES (?, ?)", (namespace.root, orjson.dumps(namespace)))

    def remove(self, names: Iterable[str]) -> None:
        self.db.executemany("DELETE FROM entries WHERE name = ?", ((name,) for name in names))

    def children(self, name: str) -> list[Entry]:
        return [Entry(*row) for row in self.db.execute(f"{_SELECT} WHERE parent = ?", (name,))]

    def replace(self, name: str, entry: Entry, namespace: CacheNamespace, label: ConversationLabel, size: int) -> None:
        (used,) = self.db.execute("SELECT used FROM entries WHERE name = ?", (name,)).fetchone()
        self.remove({name, entry.name})
        self.add(entry, namespace, label, size, used)

    def touch(self, names: Iterable[str]) -> None:
        now = time.time()
        self.db.executemany("UPDATE entries SET used = ? WHERE name = ?", ((now, name) for name in names))

    def subtrees(self, names: Iterable[str]) -> list[str]:
        """Return the names of these entries and of all their descendants."""
        query = """WITH RECURSIVE tree(name) AS (SELECT value FROM json_each(?)
            UNION SELECT entries.name FROM entries JOIN tree ON parent = tree.name) SELECT name FROM tree"""
        return [name for (name,) in self.db.execute(query, (orjson.dumps(list(names)).decode(),))]

    def lru_leaf(self, keep: str) -> str | None:
        """Return the least recently used entry that has no children, other than `keep`."""
        query = """SELECT name FROM entries AS e WHERE name != ?
            AND NOT EXISTS (SELECT 1 FROM entries WHERE parent = e.name) ORDER BY used, end DESC LIMIT 1"""
        row = self.db.execute(query, (keep,)).fetchone()
        return str(row[0]) if row else None

    def total(self) -> tuple[int, int]:
        """Return the total size of the cache files, and their number."""
        size, files = self.db.execute("SELECT size, files FROM total").fetchone()
        return int(size), int(files)

    def records(self) -> list[IndexRecord]:
        """Return every entry, parents first. Rows are read in batches, since a read blocks every engine's writes."""
        query = """SELECT rowid, name, parent, kind, end, root, topic, title, size, used, length(tokens), start
            FROM entries WHERE rowid > ? ORDER BY rowid LIMIT 500"""
        rows: list[tuple[Any, ...]] = []
        while more := self.db.execute(query, (rows[-1][0] if rows else 0,)).fetchall():
            rows += more
        return [IndexRecord(*row[1:-1]) for row in sorted(rows, key=lambda row: row[-1])]

    def namespaces(self) -> dict[str, CacheNamespace]:
        """Return the namespace of each root."""
        return {root: CacheNamespace(**orjson.loads(text)) for root, text in self.db.execute("SELECT * FROM origins")}

    def counts(self) -> dict[str, Counts]:
        return {model: Counts(**orjson.loads(counts)) for model, counts in self.db.execute("SELECT * FROM counts")}

    def add_counts(self, model: str, more: Counts) -> None:
        total = self.counts().get(model, Counts()) + more
        self.db.execute("INSERT OR REPLACE INTO counts VALUES (?, ?)", (model, orjson.dumps(total)))

    def _tip(self, chain: Chain) -> tuple[int, Entry | None]:
        num_blocks = bisect.bisect_left(chain.anchors, True, key=lambda anchor: not self._neighbours(anchor, b""))
        if not num_blocks:
            return 0, None
        start = (num_blocks - 1) * BLOCK
        wanted = chain.tokens[start : start + BLOCK]
        # In sorted order, the entry with the longest common prefix is always one of the two neighbours.
        neighbours = self._neighbours(chain.anchors[num_blocks - 1], wanted.tobytes())
        scored = [(start + common_prefix(wanted, as_tokens(entry.tokens)), entry) for entry in neighbours]
        length, entry = max(scored, key=lambda pair: pair[0], default=(0, None))
        while entry and entry.start >= length:
            entry = self._parent(entry)
        return (length, entry) if entry else (0, None)

    def _match(self, chain: Chain) -> Match:
        length, entry = self._tip(chain)
        segments, checkpoints, end = [], {}, length
        while entry:
            anchor, tokens = chain.locate(end)
            if entry.anchor != anchor or not entry.tokens.startswith(tokens) or entry.start < block_start(end - 1):
                raise sqlite3.DatabaseError("a segment is out of place")
            segments.append(entry)
            for row in self.db.execute(f"{_SELECT} WHERE parent = ? AND (kind != 'kv') = 1", (entry.name,)):
                found = Entry(*row)
                if found.start == found.end <= end and (found.anchor, found.tokens) == chain.locate(found.end):
                    checkpoints[found.end] = found
            end, entry = entry.start, self._parent(entry)
        if end:
            raise sqlite3.DatabaseError("a parent is missing")
        if not segments:
            return Match()
        return Match(length, segments[::-1], checkpoints, self._following(segments[0], length))

    def _parent(self, entry: Entry) -> Entry | None:
        parent = self.get(entry.parent)
        if parent and not parent.start < entry.start <= parent.end:
            raise sqlite3.DatabaseError("a parent is out of place")
        return parent

    def _following(self, entry: Entry, position: int) -> Tokens:
        """Return up to EXCERPT_TOKENS stored tokens from `position`, starting in `entry`."""
        query, tokens = f"{_SELECT} WHERE parent = ? AND (kind != 'kv') = 0 AND start = ? LIMIT 1", as_tokens()
        for _ in range(EXCERPT_TOKENS):
            tokens += as_tokens(entry.tokens)[position - block_start(entry.start) :]
            position = entry.end
            if len(tokens) >= EXCERPT_TOKENS or not (row := self.db.execute(query, (entry.name, position)).fetchone()):
                break
            entry = Entry(*row)
        return tokens[:EXCERPT_TOKENS]

    def _neighbours(self, anchor: str, tokens: bytes) -> list[Entry]:
        """Return the block's segments that sort directly after and directly before `tokens`."""
        query = _SELECT + " WHERE kind = 'kv' AND anchor = ? AND tokens {} ? ORDER BY tokens {} LIMIT 1"
        sides = (query.format(">=", "ASC"), query.format("<", "DESC"))
        return [Entry(*row) for side in sides for row in self.db.execute(side, (anchor, tokens))]
