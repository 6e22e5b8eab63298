"""Manages the cache's folder: adds and removes files, keeps the index in step, and enforces the size cap."""

import contextlib
import dataclasses
import errno
import os
import re
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

from omlx.core import fs
from omlx.core.cache import files
from omlx.core.cache.counts import Counts
from omlx.core.cache.files import CorruptFile, Entry, Tensor
from omlx.core.cache.index import SCHEMA, Index
from omlx.core.cache.keys import CacheNamespace
from omlx.core.cache.labels import ConversationLabel
from omlx.core.units import GB, KB, Size

DEFAULT_CAP = Size(20, is_percent=True)

# The errors that a corrupt index raises: SQLite's own, and those caused by a row of the wrong type.
INDEX_ERRORS = (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError)

_INDEX_FILES = ("index.sqlite", "index.sqlite-journal")
# An upper bound on the size of a file's header and its rows in the index.
_ENTRY_OVERHEAD = 64 * KB
_LOCK_SECONDS = 30
# The index uses a rollback journal. A write-ahead log cannot be opened on a full disk, and its memory-mapped file can
# kill the process with SIGBUS when the disk fills. With cache_spill off, a writer blocks readers only while it commits.
# secure_delete overwrites deleted rows, which hold titles and tokens.
_PRAGMAS = "PRAGMA synchronous = OFF; PRAGMA cache_spill = OFF; PRAGMA secure_delete = ON"


def is_corruption(error: Exception) -> bool:
    """Return whether rebuilding the index would fix this error. A full, busy or read-only disk is not corruption."""
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode == sqlite3.SQLITE_ERROR
    return isinstance(error, INDEX_ERRORS)


class Store:
    """The cache's folder, which threads and processes can share. Methods raise OSError or one of INDEX_ERRORS."""

    def __init__(self, cache_dir: Path, cap: Size | None = None) -> None:
        self.folder = cache_dir / f"omlx-kv-v{files.FORMAT_VERSION}"
        self._cap = DEFAULT_CAP if cap is None else cap
        self._index_path = self.folder / _INDEX_FILES[0]
        self._local = threading.local()
        self._memory_index: Index | None = None

    @property
    def index(self) -> Index:
        """The index, on this thread's own connection, which is reopened after the index is deleted or rebuilt."""
        if self._memory_index:
            return self._memory_index
        if not self._index_path.exists():
            self.rebuild(only_if_missing=True)
        inode = self._index_path.stat().st_ino
        if getattr(self._local, "inode", None) != inode:
            self.disconnect()
            self._local.index, self._local.inode = Index(self._connect()), inode
        index: Index = self._local.index
        return index

    def disconnect(self) -> None:
        if self._memory_index:
            self._memory_index.db.close()
            self._memory_index = None
        if getattr(self._local, "inode", None):
            self._local.inode = None
            self._local.index.db.close()

    def rebuild(self, only_if_missing: bool = False) -> None:
        """Rebuild the index from the files, and delete the files that are corrupt or have no parent."""
        fs.make_private(self.folder.parent)
        with fs.locked(self.folder, "index.lock"):
            if only_if_missing and self._index_path.exists():
                return
            self.disconnect()
            with self._temporary_file() as path, contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
                self._build_index(db)
                db.close()
                (self.folder / _INDEX_FILES[1]).unlink(missing_ok=True)
                path.replace(self._index_path)

    def check_integrity(self) -> bool:
        """Return whether the whole index is intact. The check is slow, so it takes a lock only to confirm a fault."""
        index, check = self.index, "PRAGMA quick_check(1)"
        with contextlib.suppress(sqlite3.Error), contextlib.closing(self._connect("mode=ro&immutable=1")) as db:
            if db.execute(check).fetchone() == ("ok",):
                return True
        return bool(index.db.execute(check).fetchone() == ("ok",))

    def use_memory_index(self) -> None:
        """Index the files in memory, for this thread only, so that a disk with no room for an index can be pruned."""
        self.disconnect()
        self._memory_index = Index(sqlite3.connect(":memory:", isolation_level=None))
        self._build_index(self._memory_index.db)

    def path(self, name: str) -> Path:
        return files.entry_path(self.folder, name)

    def add(
        self, entry: Entry, namespace: CacheNamespace, label: ConversationLabel, tensors: Mapping[str, Tensor]
    ) -> bool:
        """Store an entry, evicting others to make room. Return False if its parent is gone or it does not fit."""
        index = self.index
        size = sum(len(tensor.flat()) for tensor in tensors.values()) + _ENTRY_OVERHEAD
        if not self.evict(size, keep=entry.parent):
            return False
        with self._temporary_file() as path:
            with path.open("r+b") as file:
                files.write(file, entry, namespace, label, tensors)
                size = file.tell()
            with index.transaction():
                if entry.parent and not index.get(entry.parent):
                    return False
                index.add(entry, namespace, label, size, time.time())
                index.add_counts(namespace.model, Counts(bytes_written=size))
                fs.make_private(self.path(entry.name).parent)
                path.replace(self.path(entry.name))
        return True

    def remove(self, names: Iterable[str]) -> None:
        """Remove these entries and all their descendants."""
        index = self.index
        with index.transaction():
            subtrees = index.subtrees(names)
            # The files are deleted first, which makes room for the journal on a full disk.
            self._unlink(subtrees)
            index.remove(subtrees)

    def anonymise(self, names: Iterable[str]) -> None:
        """Rewrite these entries without their titles, and without the trailing tokens that no child needs.

        An entry that cannot be rewritten is removed.
        """
        for name in names:
            try:
                self._anonymise(name)
            except (CorruptFile, OSError):
                self.remove([name])

    def compact(self) -> None:
        """Vacuum the index, which erases all traces of deleted rows. This does nothing on a full or busy disk."""
        with contextlib.suppress(sqlite3.OperationalError):
            self.index.db.execute("VACUUM")

    def evict(self, room: int = 0, keep: str = "") -> bool:
        """Evict least recently used leaves until `room` more bytes fit under the limit. Return whether they fit."""
        index, limit = self.index, self.limit()
        if room > limit:
            if limit < self.cap():
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            return False
        while self.used() + room > limit:
            with index.transaction():
                if not (name := index.lru_leaf(keep)):
                    return False
                self._unlink([name])
                index.remove([name])
        return True

    def used(self) -> int:
        size = self.index.total()[0]
        for name in _INDEX_FILES:
            with contextlib.suppress(FileNotFoundError):
                size += (self.folder / name).stat().st_size
        return size

    def cap(self, size: Size | None = None) -> int:
        """Return the cap, or `size`, in bytes. A percentage is of the free space plus the cache's own size."""
        return (size or self._cap).of(self.used() + shutil.disk_usage(self.folder).free)

    def limit(self) -> int:
        """Return the cap, lowered if necessary to leave some free space for other programs."""
        used, disk = self.used(), shutil.disk_usage(self.folder)
        return max(0, min(self.cap(), used + disk.free - min(10 * GB, disk.total // 20)))

    def abandoned_files(self) -> list[Path]:
        """Return the temporary files whose writing process has died."""
        found = (re.fullmatch(r"writing-([0-9]{1,9})-\w{8}\.tmp", path.name) for path in self.folder.iterdir())
        return [self.folder / match[0] for match in found if match and not psutil.pid_exists(int(match[1]))]

    def remove_orphans(self, dry_run: bool = False) -> list[int]:
        """Delete empty subfolders and the cache files that the index lacks. Return the sizes of those files."""
        index, sizes = self.index, []
        unknown = [path for path in files.list_files(self.folder) if not index.get(path.stem)]
        # A writer creates its folder, renames its file and adds its row in one transaction, so this cannot race with
        # it.
        with index.transaction():
            for path in (*self.abandoned_files(), *(path for path in unknown if not index.get(path.stem))):
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(path.stat().st_size)
                    if not dry_run:
                        path.unlink()
            for folder in () if dry_run else files.list_folders(self.folder):
                with contextlib.suppress(OSError):
                    folder.rmdir()
        return sizes

    def _anonymise(self, name: str) -> None:
        index = self.index
        with index.transaction():
            if not index.get(name):
                return
            children = index.children(name)
            (entry, namespace, label), tensors = files.describe(self.path(name)), files.read(self.path(name))
            truncated = entry.cut(max((child.start for child in children), default=entry.end))
            if truncated != entry:
                tensors = {key: tensor.first_rows(truncated.end - truncated.start) for key, tensor in tensors.items()}
            self._rewrite(name, truncated, namespace, ConversationLabel(label.id), tensors)
            for child in children if truncated != entry else ():
                path, reparented = self.path(child.name), dataclasses.replace(child, parent=truncated.name)
                self._rewrite(child.name, reparented, namespace, files.describe(path)[2], files.read(path))

    def _rewrite(
        self,
        name: str,
        entry: Entry,
        namespace: CacheNamespace,
        label: ConversationLabel,
        tensors: Mapping[str, Tensor],
    ) -> None:
        """Replace the entry `name` with a new one that keeps its times. The caller must hold a transaction."""
        stat = self.path(name).stat()
        with self._temporary_file() as path:
            with path.open("r+b") as file:
                files.write(file, entry, namespace, label, tensors)
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            self.index.replace(name, entry, namespace, label, path.stat().st_size)
            fs.make_private(self.path(entry.name).parent)
            path.replace(self.path(entry.name))
        if name != entry.name:
            self._unlink([name])

    def _connect(self, options: str = "mode=rw") -> sqlite3.Connection:
        uri = f"{self._index_path.absolute().as_uri()}?{options}"
        db = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_LOCK_SECONDS)
        try:
            db.executescript(_PRAGMAS)
        except sqlite3.Error:
            db.close()
            raise
        return db

    def _build_index(self, db: sqlite3.Connection) -> None:
        db.executescript(f"PRAGMA auto_vacuum = FULL; {_PRAGMAS}; BEGIN; {SCHEMA}")
        index, found = Index(db), []
        for path in files.list_files(self.folder):
            try:
                found.append((files.describe(path), path.stat()))
            except CorruptFile:
                path.unlink(missing_ok=True)
            except FileNotFoundError:
                continue
        for (entry, namespace, label), stat in sorted(found, key=lambda pair: pair[0][0].start):
            parent = index.get(entry.parent)
            if entry.start == 0 or (parent and parent.start < entry.start <= parent.end):
                index.add(entry, namespace, label, stat.st_size, stat.st_mtime)
            else:
                self.path(entry.name).unlink(missing_ok=True)
        db.commit()

    def _unlink(self, names: list[str]) -> None:
        for name in names:
            if files.FILE_NAME.fullmatch(self.path(name).name):
                self.path(name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _temporary_file(self) -> Iterator[Path]:
        """Yield an owner-only temporary file, which is deleted afterwards unless the block renamed it."""
        descriptor, name = tempfile.mkstemp(".tmp", f"writing-{os.getpid()}-", self.folder)
        # If the file became the index, closing this descriptor later would drop other threads' SQLite locks on it.
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)
