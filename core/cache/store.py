"""The cache's folder: its files, the index kept in step with them, and the cap on both."""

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
from omlx.core.cache.files import Damaged, Entry, Tensor
from omlx.core.cache.index import SCHEMA, Index
from omlx.core.cache.keys import CacheNamespace
from omlx.core.cache.labels import ConversationLabel
from omlx.core.units import GB, KB, Size

DEFAULT_CAP = Size(20, is_percent=True)

# What a damaged index raises: SQLite's own errors, and those of a row that holds the wrong type.
INDEX_ERRORS = (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError)

_INDEX_FILES = ("index.sqlite", "index.sqlite-journal")
# More than a file's header and its rows in the index take.
_ENTRY_OVERHEAD = 64 * KB
_LOCK_SECONDS = 30
# The index has a rollback journal. A write-ahead log cannot be opened on a full disk, and its mapped file can end
# the process with SIGBUS when the disk fills. With no spilling, a writer keeps readers out only as it commits.
# A deleted row is overwritten, since it holds a title and tokens.
_PRAGMAS = "PRAGMA synchronous = OFF; PRAGMA cache_spill = OFF; PRAGMA secure_delete = ON"


def is_damage(error: Exception) -> bool:
    """Whether rebuilding the index would help, as it would not with a full, busy or read-only disk."""
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode == sqlite3.SQLITE_ERROR
    return isinstance(error, INDEX_ERRORS)


class Store:
    """Safe for several threads and processes. Methods raise OSError or one of INDEX_ERRORS."""

    def __init__(self, cache_dir: Path, cap: Size | None = None) -> None:
        self.folder = cache_dir / f"omlx-kv-v{files.FORMAT_VERSION}"
        self._cap = DEFAULT_CAP if cap is None else cap
        self._index_path = self.folder / _INDEX_FILES[0]
        self._local = threading.local()
        self._stand_in: Index | None = None

    @property
    def index(self) -> Index:
        """This thread's connection. It follows the index when that is deleted or rebuilt."""
        if self._stand_in:
            return self._stand_in
        if not self._index_path.exists():
            self.rebuild(only_if_missing=True)
        inode = self._index_path.stat().st_ino
        if getattr(self._local, "inode", None) != inode:
            self.disconnect()
            self._local.index, self._local.inode = Index(self._connect()), inode
        index: Index = self._local.index
        return index

    def disconnect(self) -> None:
        if self._stand_in:
            self._stand_in.db.close()
            self._stand_in = None
        if getattr(self._local, "inode", None):
            self._local.inode = None
            self._local.index.db.close()

    def rebuild(self, only_if_missing: bool = False) -> None:
        """Replace the index with one read from the files, and remove the files that it cannot hold."""
        fs.make_private(self.folder.parent)
        with fs.locked(self.folder, "index.lock"):
            if only_if_missing and self._index_path.exists():
                return
            self.disconnect()
            with self._temporary() as path, contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
                self._fill(db)
                db.close()
                (self.folder / _INDEX_FILES[1]).unlink(missing_ok=True)
                path.replace(self._index_path)

    def is_sound(self) -> bool:
        """Check the whole index. That takes long, so engines are locked out only to confirm a fault."""
        index, check = self.index, "PRAGMA quick_check(1)"
        with contextlib.suppress(sqlite3.Error), contextlib.closing(self._connect("mode=ro&immutable=1")) as db:
            if db.execute(check).fetchone() == ("ok",):
                return True
        return bool(index.db.execute(check).fetchone() == ("ok",))

    def index_in_memory(self) -> None:
        """Read the files into an index for this thread alone, so that a disk too full to hold one can be freed."""
        self.disconnect()
        self._stand_in = Index(sqlite3.connect(":memory:", isolation_level=None))
        self._fill(self._stand_in.db)

    def path(self, name: str) -> Path:
        return files.entry_path(self.folder, name)

    def add(
        self, entry: Entry, origin: CacheNamespace, topic: ConversationLabel, tensors: Mapping[str, Tensor]
    ) -> bool:
        """Store an entry, evicting others for room. False if its parent is gone or it does not fit."""
        index = self.index
        size = sum(len(tensor.flat()) for tensor in tensors.values()) + _ENTRY_OVERHEAD
        if not self.evict(size, spare=entry.parent):
            return False
        with self._temporary() as path:
            with path.open("r+b") as file:
                files.write(file, entry, origin, topic, tensors)
                size = file.tell()
            with index.transaction():
                if entry.parent and not index.get(entry.parent):
                    return False
                index.add(entry, origin, topic, size, time.time())
                index.count(origin.model, Counts(bytes_written=size))
                fs.make_private(self.path(entry.name).parent)
                path.replace(self.path(entry.name))
        return True

    def remove(self, names: Iterable[str]) -> None:
        """Remove entries with all that depends on them."""
        index = self.index
        with index.transaction():
            doomed = index.subtrees(names)
            # The files go first, which on a full disk makes room for the journal.
            self._unlink(doomed)
            index.remove(doomed)

    def disown(self, names: Iterable[str]) -> None:
        """Write these entries again without their title, and without the tokens that no other entry goes on from.

        An entry that cannot be written again is removed.
        """
        for name in names:
            try:
                self._disown(name)
            except (Damaged, OSError):
                self.remove([name])

    def compact(self) -> None:
        """Give back the index's slack, with any trace of a deleted row. A full or busy disk puts that off."""
        with contextlib.suppress(sqlite3.OperationalError):
            self.index.db.execute("VACUUM")

    def evict(self, room: int = 0, spare: str = "") -> bool:
        """Remove the least recently used leaves until `room` more bytes fit under the limit, and say if they do."""
        index, limit = self.index, self.limit()
        if room > limit:
            if limit < self.cap():
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            return False
        while self.used() + room > limit:
            with index.transaction():
                if not (name := index.stalest_leaf(spare)):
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
        """A percentage is of the space that the cache could have: what is free and what it holds."""
        return (size or self._cap).of(self.used() + shutil.disk_usage(self.folder).free)

    def limit(self) -> int:
        """The cap, lowered so that other programs keep some free space."""
        used, disk = self.used(), shutil.disk_usage(self.folder)
        return max(0, min(self.cap(), used + disk.free - min(10 * GB, disk.total // 20)))

    def leftovers(self) -> list[Path]:
        """Temporary files whose writer died."""
        found = (re.fullmatch(r"writing-([0-9]{1,9})-\w{8}\.tmp", path.name) for path in self.folder.iterdir())
        return [self.folder / match[0] for match in found if match and not psutil.pid_exists(int(match[1]))]

    def sweep(self, dry_run: bool = False) -> list[int]:
        """Remove our empty folders and the files of ours that the index does not hold. Gives the files' sizes."""
        index, sizes = self.index, []
        unknown = [path for path in files.list_files(self.folder) if not index.get(path.stem)]
        # Another writer makes its folder, renames its file and adds its row in one transaction.
        with index.transaction():
            for path in (*self.leftovers(), *(path for path in unknown if not index.get(path.stem))):
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(path.stat().st_size)
                    if not dry_run:
                        path.unlink()
            for folder in () if dry_run else files.list_folders(self.folder):
                with contextlib.suppress(OSError):
                    folder.rmdir()
        return sizes

    def _disown(self, name: str) -> None:
        index = self.index
        with index.transaction():
            if not index.get(name):
                return
            children = index.children(name)
            (entry, origin, topic), tensors = files.describe(self.path(name)), files.read(self.path(name))
            short = entry.cut(max((child.start for child in children), default=entry.end))
            if short != entry:
                tensors = {key: tensor.first_rows(short.end - short.start) for key, tensor in tensors.items()}
            self._rewrite(name, short, origin, ConversationLabel(topic.id), tensors)
            for child in children if short != entry else ():
                path, adopted = self.path(child.name), dataclasses.replace(child, parent=short.name)
                self._rewrite(child.name, adopted, origin, files.describe(path)[2], files.read(path))

    def _rewrite(
        self, name: str, entry: Entry, origin: CacheNamespace, topic: ConversationLabel, tensors: Mapping[str, Tensor]
    ) -> None:
        """Put an entry in the place of another, whose times it keeps. The caller holds a transaction."""
        stat = self.path(name).stat()
        with self._temporary() as path:
            with path.open("r+b") as file:
                files.write(file, entry, origin, topic, tensors)
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            self.index.replace(name, entry, origin, topic, path.stat().st_size)
            fs.make_private(self.path(entry.name).parent)
            path.replace(self.path(entry.name))
        self._unlink([name] * (name != entry.name))

    def _connect(self, options: str = "mode=rw") -> sqlite3.Connection:
        uri = f"{self._index_path.absolute().as_uri()}?{options}"
        db = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_LOCK_SECONDS)
        try:
            db.executescript(_PRAGMAS)
        except sqlite3.Error:
            db.close()
            raise
        return db

    def _fill(self, db: sqlite3.Connection) -> None:
        db.executescript(f"PRAGMA auto_vacuum = FULL; {_PRAGMAS}; BEGIN; {SCHEMA}")
        index, found = Index(db), []
        for path in files.list_files(self.folder):
            try:
                found.append((files.describe(path), path.stat()))
            except Damaged:
                path.unlink(missing_ok=True)
            except FileNotFoundError:
                continue
        for (entry, origin, topic), stat in sorted(found, key=lambda pair: pair[0][0].start):
            parent = index.get(entry.parent)
            if entry.start == 0 or (parent and parent.start < entry.start <= parent.end):
                index.add(entry, origin, topic, stat.st_size, stat.st_mtime)
            else:
                self.path(entry.name).unlink(missing_ok=True)
        db.commit()

    def _unlink(self, names: list[str]) -> None:
        for name in names:
            if files.FILE_NAME.fullmatch(self.path(name).name):
                self.path(name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[Path]:
        """An owner-only file that is removed afterwards, unless it was renamed."""
        descriptor, name = tempfile.mkstemp(".tmp", f"writing-{os.getpid()}-", self.folder)
        # Closing it once it had become the index would drop the locks that other threads hold on that.
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)
