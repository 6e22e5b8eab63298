import functools
import json
import shutil
import subprocess
import time

import pytest
from click.testing import CliRunner

from omlx.cli.main import main
from omlx.core.cache import files, maintenance
from omlx.core.cache.store import Store
from omlx.core.errors import OmlxError
from omlx.core.units import GB, parse_duration, parse_size
from omlx.server.client.http import Client
from support.engine import conversation, words
from support.models import random_model
from support.server import OMLX, eventually, omlx, serving
from support.templates import QWEN_XML


def cache(*args, code=0):
    result = CliRunner().invoke(main, ["cache", *map(str, args), "--json"])
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def on_disk(home):
    return {path: path.stat().st_size for path in files.list_files(Store(home / "cache").folder)}


@pytest.fixture
def rig(tiny, rigs):
    """Has cached three conversations of a dense model, and then one of a hybrid."""
    rig = rigs(tiny())
    for salt in range(3):
        rig.ask(conversation(words(400, salt), system=words(300)))
        rig.core.flush()
    rig.ask(conversation(words(400)), folder=tiny("hybrid"))
    rig.restart()
    return rig


def test_stats_add_up(rig, home):
    run = rig.ask(conversation(words(400), system=words(300)))
    rig.core.flush()
    stats = cache("stats")
    assert (stats["requests"], stats["ssd_tokens"], stats["files"]) == (5, run.cached, len(on_disk(home)))
    assert stats["bytes_written"] == sum(on_disk(home).values()) < stats["disk_bytes"] < stats["disk_cap"]
    assert stats["ram_hit_rate"] == stats["ram_tokens"] / (stats["ram_tokens"] + run.cached + stats["computed_tokens"])
    assert sum(row["bytes"] for row in cache("ls")) == stats["bytes_written"]


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("num_shared", [40, 300])
def test_ls_does_not_date_a_conversation_by_another_that_shares_its_prefix(tiny, family, num_shared):
    def ask(question):
        messages = [{"role": "system", "content": words(num_shared)}, {"role": "user", "content": question}]
        with serving(tiny(family)) as served:
            served.openai.chat.completions.create(model="default", messages=messages, max_tokens=2, temperature=0)
        return {row["title"]: row["last_used"] for row in cache("ls")}

    first = ask("Old?")
    second = ask("New?")
    assert second["Old?"] <= first["Old?"] < second["New?"]
    assert ask("New?")["New?"] > second["New?"]


def test_clear_leaves_no_empty_folder_and_disturbs_no_reader_or_writer(rig, home):
    folder = Store(home / "cache").folder
    reader = files.list_files(folder)
    first = next(reader)
    cache("clear")
    assert not [path for path in folder.iterdir() if path.is_dir()]
    assert {path.parent for path in reader} <= {first.parent}
    rig.ask(words(400))
    rig.restart()
    assert rig.ask(words(400)).computed == 1


def test_prune_frees_the_least_recently_used_and_says_how_much(rig, home):
    rig.ask(conversation(words(400, 0), system=words(300)))
    rig.restart()
    before = on_disk(home)
    planned = cache("prune", "--max-size", "1MB", "--dry-run")
    assert on_disk(home) == before
    assert cache("prune", "--max-size", "1MB") == {**planned, "dry_run": False}
    assert sum(on_disk(home).values()) == sum(before.values()) - planned["bytes"] <= 2**20
    assert rig.ask(conversation(words(400, 0), system=words(300))).computed == 1


def test_prune_by_model_and_by_age(rig, home):
    assert cache("prune")["files"] == cache("prune", "--older-than", "1h")["files"] == 0
    cache("prune", "--model", "hybrid")
    assert {row["model"] for row in cache("ls")} == {"dense"}
    with maintenance.open_store(home / "cache", None) as store:
        store.index.db.execute("UPDATE entries SET used = ?", (time.time() - parse_duration("8d"),))
    rig.ask(conversation(words(400, 1), system=words(300)))
    rig.restart()
    assert cache("prune", "--older-than", "7d")["files"] > 0
    assert [rig.ask(conversation(words(400, salt), system=words(300))).cached > 700 for salt in (1, 2)] == [True, False]
    assert "In the cache: dense" in CliRunner().invoke(main, ["cache", "prune", "--model", "nonesuch"]).output


def test_prune_takes_an_alias(rig, tiny):
    assert CliRunner().invoke(main, ["alias", "coder", str(tiny("hybrid"))]).exit_code == 0
    cache("prune", "--model", "coder")
    assert {row["model"] for row in cache("ls")} == {"dense"}


def test_bare_prune_removes_what_can_never_be_used(rig, home, tmp_path):
    kept = on_disk(home)
    for name in ("deleted", "replaced"):
        rig.ask(words(300), folder=random_model(tmp_path / name, seed=len(name)))
    rig.restart()
    shutil.rmtree(tmp_path / "deleted")
    random_model(tmp_path / "replaced", seed=99)
    leftover = Store(home / "cache").folder / "writing-999999999-abcdefgh.tmp"
    leftover.write_bytes(b"half a file")
    assert set(cache("prune")["reasons"]) == {"of weights that are gone", "left by a crash"}
    assert (on_disk(home), leftover.exists()) == (kept, False)


def test_prune_does_not_blame_the_weights_for_an_upgrade(rig, monkeypatch):
    monkeypatch.setattr("omlx.core.cache.keys.REVISIONS", dict.fromkeys(("cpu", "cuda", "portable"), 99))
    assert set(cache("prune")["reasons"]) == {"computed by older code"}


@pytest.mark.parametrize("command", [["clear"], ["prune", "--max-size", "0"]])
def test_only_our_own_files_are_deleted(rig, home, command):
    ours = next(iter(on_disk(home)))
    theirs = [home / "cache" / ours.name, ours.with_name("model.safetensors"), ours.parents[1] / "notes.tmp"]
    for path in theirs:
        path.write_text("precious")
    assert cache(*command)["files"] > 0
    assert not on_disk(home)
    assert all(path.read_text() == "precious" for path in theirs)


@pytest.fixture
def on_small_disk(rig, home, tmp_path):
    """Runs a script in a mount namespace, where `small/cache` is a copy of the cache on a disk of its own."""
    private, mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"], "mount -t tmpfs -o size=8m small small"
    (tmp_path / "small").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    rig.core.flush()

    def run(script, *args):
        script = f'{mount} && cp -r "$1" small/ && shift; {script}; "$@" --json --paged-ssd-cache-dir small/cache'
        command = [*private, script, "sh", home / "cache", OMLX, *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr.splitlines()

    return run


FILL = "cat /dev/zero > small/filler 2> /dev/null"


@pytest.mark.parametrize("script", [FILL, f"rm small/cache/*/index.sqlite; {FILL}"])
@pytest.mark.parametrize("command", ["clear", "prune --max-size 0"])
def test_a_disk_with_no_byte_free_can_be_freed(on_small_disk, home, script, command):
    assert on_small_disk(script, "cache", *command.split())[0]["files"] == len(on_disk(home)) > 0


@pytest.mark.parametrize("script", [FILL, "mount -o remount,ro small"])
def test_an_engine_that_starts_on_a_full_or_read_only_disk_answers_with_one_warning(on_small_disk, tiny, rig, script):
    options = ("--local", "--max-tokens", 6, "--temperature", 0)
    reply, warnings = on_small_disk(script, "run", tiny("hybrid"), words(400), *options)
    assert reply["text"] == rig.ask(conversation(words(400)), folder=tiny("hybrid")).text
    # On a full disk the cache gives its space back, so only a read-only one is sure to hit.
    assert script == FILL or reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 400
    assert len(warnings) <= 1


def test_verify_finds_and_removes_damage(rig, home):
    assert cache("verify")["damaged"] == []
    victim = max(on_disk(home))
    victim.write_bytes(victim.read_bytes()[:-1] + b"?")
    assert [each["file"] for each in cache("verify", code=1)["damaged"]] == [str(victim)]
    assert cache("verify") == {"files": len(on_disk(home)), "damaged": [], "removed": 0}


def test_warm_readies_any_question_under_a_system_text(tiny, rigs, tmp_path):
    (tmp_path / "system.txt").write_text(words(300))
    done = omlx("cache", "warm", tiny("hybrid"), "-f", tmp_path / "system.txt", "--local", "--json")
    assert (
        rigs(tiny("hybrid")).ask(conversation("Well?", system=words(300))).cached
        == json.loads(done.stdout)["tokens"]
        > 300
    )


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_warming_twice_computes_nothing(tiny, family):
    def warm(served):
        result = Client(served.url).post("/omlx/cache/warm", {"model": "default", "system": words(300)})
        return result["tokens"] - result["cached_tokens"], served.status()["totals"]["prefilled_tokens"]

    with serving(tiny(family)) as served:
        num_tokens, _ = warm(served)
        assert warm(served) == (0, num_tokens)
    with serving(tiny(family)) as served:
        assert warm(served) == (0, 0)


def test_the_clear_route_empties_both_tiers_and_ls_names_conversations(tiny):
    with serving(tiny()) as served:

        def cached():
            messages = [{"role": "user", "content": "What is \x1b[2J this?\n" + words(300)}]
            reply = served.openai.chat.completions.create(model="default", messages=messages, max_tokens=2)
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [cached() > 300 for _ in range(2)] == [False, True]
        served.server.service.engine.sync(with_disk=True)
        assert "What is \\x1b[2J this? A 0 7" in CliRunner().invoke(main, ["cache", "ls"]).output
        assert Client(served.url).post("/v1/cache/clear")["disk_bytes"] > 0
        assert cached() == 0


def test_the_clear_route_also_ends_the_readying_of_the_next_turn(tmp_path):
    with serving(random_model(tmp_path / "model", template=QWEN_XML)) as served:
        messages = [{"role": "user", "content": words(3000)}]
        ask = functools.partial(
            served.openai.chat.completions.create, model="default", messages=messages, reasoning_effort="none"
        )
        ask(max_tokens=300)
        Client(served.url).post("/v1/cache/clear")
        eventually(lambda: not served.server.service.engine._call(lambda core: core.scheduler.queues.requests).result())
        assert ask(max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0


def test_sizes_and_ages_are_read_as_typed():
    sizes = {"10GB": 10 * GB, "10g": 10 * GB, " 1.5 GiB": 1.5 * GB, "20%": 200, "512 mb": GB / 2, "0": 0, "7B": 7}
    assert {text: parse_size(text).of(1000) for text in sizes} == sizes
    ages = {"7d": 604800, "12h": 43200, "1h 30m": 5400, "2 weeks": 1209600, "0.5D": 43200}
    assert {text: parse_duration(text) for text in ages} == ages


@pytest.mark.parametrize("text", ["", "10", "ten", "-1g", "1,5GB", "120%", "1e9", "nan", "7 moons", "٣g"])
def test_other_sizes_and_ages_are_refused_with_the_forms(text):
    with pytest.raises(OmlxError, match="10GB"):
        parse_size(text)
    with pytest.raises(OmlxError, match="7d"):
        parse_duration(text)
