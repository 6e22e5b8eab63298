import contextlib
import itertools
import logging
import math
import os
import random
import resource
import shutil
import signal
import sqlite3
import threading

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model
from safetensors import safe_open

from omlx.core.cache import files, maintenance
from omlx.core.cache.disk import QUEUE_BYTES
from omlx.core.cache.keys import Chain, as_tokens
from omlx.core.cache.kv import KV, export_state, import_state
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.store import Store
from omlx.core.models.adapter import adapt
from omlx.core.units import Size
from support.engine import chat_of, conversation, words
from support.models import random_model

QUESTION = conversation(words(400), system=words(300, 1))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def stored(rig):
    """The files, in the order of their tokens."""
    paths = files.list_files(rig.worker.disk.store.folder)
    return sorted(((files.describe(path)[0], path) for path in paths), key=lambda pair: (pair[0].start, pair[0].end))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "flipped in its data": lambda path: flip(path, -100),
    "flipped in its header": lambda path: flip(path, 150),
    "flipped in its length": lambda path: flip(path, 6),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "swapped": lambda path: shutil.copy(next(p for p in files.list_files(path.parents[1]) if p != path), path),
}


@pytest.fixture
def filled(tiny, rigs, family):
    """An engine that has just restarted with QUESTION on disk, and the first answer."""
    rig = rigs(tiny(family))
    first = rig.ask(QUESTION)
    rig.restart()
    return rig, first


@pytest.mark.parametrize(("family", "kind"), [("dense", "kv"), ("hybrid", "kv"), ("hybrid", "turn")])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_shortens_the_hit_and_is_written_again(filled, kind, damage, caplog):
    rig, first = filled
    whole = first.request.prompt.history_end
    DAMAGE[damage](next(path for entry, path in stored(rig) if entry.kind == kind and entry.start >= 512))
    second = rig.ask(QUESTION)
    assert second.tokens == first.tokens
    assert 300 <= second.cached <= 512
    rig.restart()
    assert rig.ask(QUESTION).cached >= whole
    assert len(warnings(caplog)) == (damage != "deleted")


@pytest.mark.parametrize("family", ["dense"])
def test_a_tail_that_goes_in_the_middle_of_a_look_up_hides_nothing_above_it(filled, tmp_path):
    rig, _ = filled
    entry, origin, _ = files.describe(next(path for entry, path in stored(rig) if entry.start == 256))
    chain = Chain(origin.root, as_tokens(chat_of(rig.folder).prompt(QUESTION).tokens))
    rig.core.close()
    for moment in itertools.count():
        folder = shutil.copytree(rig.settings.cache_dir, tmp_path / str(moment))
        reader, remover, queries = Store(folder), Store(folder), itertools.count()

        def interfere(sql, moment=moment, remover=remover, queries=queries):
            if next(queries) == moment:
                with contextlib.suppress(sqlite3.OperationalError):
                    remover.remove([entry.name])

        remover.index.db.execute("PRAGMA busy_timeout = 0")
        reader.index.db.set_trace_callback(interfere)
        assert reader.index.match(chain).length in (256, len(chain.tokens))
        reader.disconnect()
        remover.disconnect()
        if next(queries) <= moment:
            break
    rig.start()


@pytest.mark.parametrize("family", ["hybrid"])
def test_every_file_damaged_is_still_one_warning_and_one_miss(filled, caplog):
    rig, first = filled
    for _, path in stored(rig):
        flip(path, -1)
    second = rig.ask(QUESTION)
    assert (second.tokens, second.cached, len(warnings(caplog))) == (first.tokens, 0, 1)
    rig.restart()
    assert rig.ask(QUESTION).cached == first.request.prompt.history_end


def scramble(path):
    data, noise = bytearray(path.read_bytes()), random.Random(0)
    data[4096:] = noise.randbytes(len(data) - 4096)
    path.write_bytes(data)


def execute(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute(statement)

    return damage


@pytest.mark.parametrize("family", ["hybrid"])
@pytest.mark.parametrize(
    "damage",
    [
        DAMAGE["deleted"],
        DAMAGE["emptied"],
        scramble,
        lambda path: path.write_text("not a database" * 100),
        lambda path: os.truncate(path, 8192),
        execute("UPDATE entries SET parent = name"),
        execute("UPDATE entries SET start = 'text' WHERE start = 256"),
        execute("DROP TABLE total"),
    ],
)
def test_a_lost_or_damaged_index_is_rebuilt(filled, damage, caplog):
    rig, first = filled
    rig.core.close()
    damage(rig.worker.disk.store.folder / "index.sqlite")
    rig.start()
    second = rig.ask(QUESTION)
    rig.core.flush()
    assert (second.tokens, second.cached) == (first.tokens, first.request.prompt.history_end)
    assert len(warnings(caplog)) <= 1


@pytest.mark.parametrize("family", ["dense"])
def test_the_whole_folder_may_vanish_under_a_running_engine(filled):
    rig, first = filled
    rig.ask(QUESTION)
    rig.core.flush()
    shutil.rmtree(rig.settings.cache_dir)
    assert rig.ask(QUESTION).tokens == first.tokens
    rig.restart()
    assert rig.ask(QUESTION).computed == 1


@contextlib.contextmanager
def file_size_limit(num_bytes):
    """Writes past it fail as on a full disk, for root too."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_costs_one_warning(tiny, rigs, caplog):
    rig, expected = rigs(tiny()), rigs(tiny(), no_cache=True).ask(QUESTION)
    with file_size_limit(200_000):
        runs = [rig.ask(QUESTION) for _ in range(3)]
        rig.core.flush()
    assert [run.tokens for run in runs] == [expected.tokens] * 3
    assert runs[-1].computed == 1
    assert len(warnings(caplog)) == 1
    assert not list(rig.worker.disk.store.folder.glob("*.tmp"))


def test_a_folder_that_cannot_be_made_costs_one_warning(tiny, rigs, tmp_path, caplog):
    (tmp_path / "file").touch()
    rig = rigs(tiny(), paged_ssd_cache_dir=tmp_path / "file" / "cache")
    assert [rig.ask(QUESTION).computed for _ in range(2)][1] == 1
    rig.core.flush()
    (warning,) = warnings(caplog)
    assert "--paged-ssd-cache-dir" in warning


def test_other_weights_under_the_same_name_miss_and_the_old_kv_stays(rigs, tmp_path):
    rig = rigs(random_model(tmp_path / "model", seed=1))
    first = rig.ask(QUESTION)
    random_model(tmp_path / "model", seed=2)
    rig.restart()
    second = rig.ask(QUESTION)
    assert second.cached == 0
    assert second.tokens != first.tokens
    random_model(tmp_path / "model", seed=1)
    rig.restart()
    assert rig.ask(QUESTION).computed == 1


def test_a_stalled_disk_neither_stalls_decoding_nor_fills_the_queue(tiny, rigs, monkeypatch):
    monkeypatch.setattr("omlx.core.cache.disk.QUEUE_BYTES", QUEUE_BYTES // 512)
    rig, released = rigs(tiny()), threading.Event()
    rig.worker.disk.drain()
    rig.worker.disk._writer.submit(released.wait)
    run = rig.submit(words(1500), max_tokens=20)
    while rig.core.step():
        assert rig.worker.disk.queued_bytes <= 2 * QUEUE_BYTES // 512
    backlog = rig.worker.ram.unsaved_bytes + rig.worker.disk.queued_bytes
    released.set()
    assert (len(run.tokens), backlog) == (20, 1519 * rig.model().memory.token_bytes)
    rig.crash()
    assert rig.ask(words(1500)).computed == 1


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("patience", [math.inf, 0])
def test_a_prompt_waits_for_its_kv_on_the_way_to_the_disk_but_not_for_ever(tiny, rigs, family, patience, monkeypatch):
    monkeypatch.setattr("omlx.core.engine.admission.WRITER_SECONDS", patience)
    rig, released = rigs(tiny(family), hot_cache_max_size=Size(0)), threading.Event()
    rig.worker.disk._writer.submit(released.wait, 60)
    first = rig.submit(conversation(words(600)))
    while rig.core.step():
        pass
    assert not rig.worker.ram.sequences
    again, other = rig.submit(conversation(words(600))), rig.submit(conversation(words(50, 1)))
    while rig.core.step():
        pass
    ended = [bool(run.events) for run in (again, other)]
    released.set()
    rig.finish()
    assert ended == [not patience, True]
    assert (again.cached > 600) if patience else (again.cached == 0)
    assert again.tokens == first.tokens


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_the_cap_covers_every_model_and_strands_no_child(tiny, rigs, family):
    old = rigs(tiny("window"))
    for salt in range(6):
        old.ask(words(900, salt))
    old.restart()
    cap, folder = 2_000_000, old.worker.disk.store.folder
    rig = rigs(tiny(family), paged_ssd_cache_max_size=Size(cap))
    for salt in range(6):
        rig.core.flush()
        assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= cap
        rig.ask(conversation(words(500, salt), system=words(300)))
    rig.restart()
    names = {entry.name for entry, _ in stored(rig)}
    assert all(entry.parent in names for entry, _ in stored(rig) if entry.start)
    assert rig.ask(conversation(words(500, 5), system=words(300))).cached > 800


def test_a_prompt_larger_than_the_cap_keeps_its_beginning(tiny, rigs):
    rig = rigs(tiny(), paged_ssd_cache_max_size=Size(1_000_000))
    rig.ask(words(1500))
    rig.restart()
    assert rig.ask(words(1500)).cached in (256, 512, 768)


@pytest.mark.parametrize("family", ["hybrid"])
def test_files_are_private_versioned_safetensors(filled):
    rig, _ = filled
    rig.ask(QUESTION)
    rig.core.flush()
    for path in [rig.settings.cache_dir, *rig.settings.cache_dir.rglob("*")]:
        assert path.stat().st_mode & 0o077 == 0, path
    for entry, path in stored(rig):
        with safe_open(path, "numpy") as file:
            assert file.metadata()["omlx_kv"] == "1"
            assert file.get_tensor("tokens").tobytes() == entry.tokens


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("family", ["window", "listed"])
def test_half_precision_kv_comes_back_bit_for_bit(tiny, family, dtype):
    model = load_model(tiny(family))[0]
    model.set_dtype(dtype)
    layout, tokens = KVLayout(adapt(model)), mx.arange(3, 73)[None]
    original, copy = KV(layout), KV(layout)
    model(tokens, cache=original.layers)
    original.length = 70
    for start, end in ((0, 9), (9, 70)):
        copy.import_rows(original.export_rows(start, end).data, end - start)
    copy.resume(import_state(export_state(original.snapshot())))
    assert mx.array_equal(*(model(tokens[:, :5], cache=kv.layers) for kv in (original, copy)))


@pytest.mark.parametrize("family", ["hybrid"])
def test_prune_and_clear_at_any_moment_change_no_answer(filled):
    rig, first = filled
    done = threading.Event()

    def tidy():
        while not done.is_set():
            with maintenance.open_store(rig.settings.cache_dir, None) as store:
                maintenance.prune(store, max_size=Size(400_000))
                maintenance.clear(store)

    thread = threading.Thread(target=tidy)
    thread.start()
    try:
        for _ in range(5):
            assert rig.ask(QUESTION).tokens == first.tokens
            rig.restart()
    finally:
        done.set()
        thread.join()
