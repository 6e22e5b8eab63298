"""Whatever happens to the cache, every answer is the one that a cold engine gives."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from omlx.core.cache import files, maintenance
from omlx.core.units import Size
from support.engine import Rig, conversation, words

text = st.builds(words, st.sampled_from([1, 20, 70, 260]), st.integers(0, 2))
turn = st.tuples(
    st.sampled_from(["ask", "ask", "start", "cancel"]),
    st.integers(0, 9),  # which earlier conversation to build on
    st.integers(0, 2),  # how many of its last turns to drop
    text,
    st.integers(1, 8),  # steps to run before going on, for "start" and "cancel"
)
mishap = st.tuples(st.sampled_from(["restart", "crash", "spill", "prune", "damage"]), st.integers(0, 99))


def suffer(rig, kind, number):
    if kind == "spill":
        rig.worker.ram.evict(number * 10_000)
        return
    rig.finish()
    rig.restart() if kind == "restart" else rig.crash()
    if kind == "prune":
        with maintenance.open_store(rig.settings.cache_dir, None) as store:
            maintenance.prune(store, max_size=Size(number * 10_000))
    elif kind == "damage" and (paths := sorted(files.list_files(rig.worker.disk.store.folder))):
        paths[number % len(paths)].write_bytes(b"damaged")


@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
def test_cached_equals_cold(tiny, rigs, family):
    cold = rigs(tiny(family), no_cache=True)

    @settings(max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(turn | turn | mishap, min_size=6, max_size=14), st.sampled_from([0, 600_000, 10**8]))
    def check(actions, ram_cap):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(tiny(family), chunk=64, paged_ssd_cache_dir=Path(folder), hot_cache_max_size=Size(ram_cap))
            try:
                runs = play(rig, actions)
            finally:
                rig.core.close()
        for run in runs:
            expected, length = cold.ask(run.request.prompt.tokens, 10), len(run.tokens)
            assert length == 10 or run.final.reason == "cancelled"
            assert run.tokens == expected.tokens[:length]
            assert run.logprobs == pytest.approx(expected.logprobs[:length], abs=2e-3)

    check()


def play(rig, actions):
    histories, runs = [[]], []
    for kind, number, *rest in actions:
        if not rest:
            suffer(rig, kind, number)
            continue
        num_dropped, question, num_steps = rest
        earlier = histories[-1 - number % len(histories)]
        texts = [*earlier[: max(0, len(earlier) - 2 * num_dropped)], question]
        runs.append(run := rig.submit(conversation(*texts, system=words(90)), max_tokens=10))
        if kind == "ask":
            rig.step_until(lambda run=run: run.request.outcome)
        else:
            for _ in range(num_steps):
                rig.core.step()
            if kind == "cancel" and not run.request.outcome:
                rig.abort(run)
        histories.append([*texts, run.text or "nothing"])
    rig.finish()
    return runs
