import json
import re
import shlex
import time

import pytest
from click.testing import CliRunner

from omlx.cli.main import main
from omlx.core.errors import OmlxError
from omlx.core.units import Size
from omlx.server.client.http import Client
from support.engine import words
from support.models import CHATML, puppet, random_model
from support.server import eventually, serving
from support.templates import HERMES, QWEN_MARKERS, QWEN_XML


def send(served, *texts, system=None, max_tokens=3, **options):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    messages = [*([{"role": "system", "content": system}] if system else []), *turns]
    return served.openai.chat.completions.create(model="default", messages=messages, max_tokens=max_tokens, **options)


def why(served, reply):
    return served.owner.get(f"/omlx/cache/why?id={reply.id}")


def clocked(now):
    return f"You are an agent.\n{words(100)}\nCurrent time (UTC): {now}\n{words(400, 1)}"


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_clock_is_found_across_a_restart_and_its_pattern_offered(tiny, family):
    with serving(tiny(family)) as served:
        assert why(served, send(served, "hi", system=clocked("10:01")))["cause"] == "new"
    with serving(tiny(family)) as served:
        reply = send(served, "hi", system=clocked("10:02"))
        assert why(served, send(served, "another question", system=clocked("10:02")))["cause"] == "hit"
    found = json.loads(CliRunner().invoke(main, ["cache", "why", "--json"]).stdout)
    assert reply.id.endswith(found["id"])
    assert (found["cause"], found["message"], found["line"]) == ("changed", 1, 3)
    assert (found["before"], found["after"]) == ("Current time (UTC): 10:01", "Current time (UTC): 10:02")
    assert found["tokens"] == reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
    pattern = shlex.split(found["fix"])[-1]
    assert [line for line in clocked("23:59").split("\n") if re.search(pattern, line)] == ["Current time (UTC): 23:59"]


def test_an_edit_a_changed_tool_and_a_missing_checkpoint_are_told_apart(tiny):
    def tool(description):
        return [{"type": "function", "function": {"name": "f", "description": description}}]

    with serving(tiny("hybrid")) as served:
        send(served, "one", "two", "a\nb\nc" + words(200), "four", "five")
        edited = why(served, send(served, "one", "two", "a\nB\nc" + words(200), "four", "five"))
        assert (edited["cause"], edited["message"], edited["line"], edited["after"]) == ("changed", 3, 2, "B")
        send(served, words(400, 3) + "x")
        assert why(served, send(served, words(400, 3) + "y"))["cause"] == "checkpoint"
        send(served, words(900), tools=tool("old"))
        assert "tool definitions" in why(served, send(served, words(900), tools=tool("new")))["summary"]
        with pytest.raises(OmlxError, match="No recent request"):
            Client(served.url).get("/omlx/cache/why?id=nonesuch")


def test_an_eviction_is_told_from_a_changed_prompt(tiny):
    with serving(tiny(), paged_ssd_cache_max_size=Size(0), hot_cache_max_size=Size(600_000)) as served:
        replies = [send(served, words(400, salt)) for salt in (0, 1, 0)]
        assert why(served, replies[-1])["cause"] == "evicted"


def test_an_eviction_is_told_after_a_restart_and_another_kv_format_is_none(tiny, home):
    def cause(**settings):
        with serving(tiny(), **settings) as served:
            return why(served, send(served, words(400)))["cause"]

    assert cause() == "new"
    assert CliRunner().invoke(main, ["cache", "prune", "--max-size", "0"]).exit_code == 0
    assert [cause(), cause(kv_bits="8")] == ["evicted", "new"]


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_lines_that_volatile_moves_are_no_miss_and_keep_the_others_numbers(tiny, family):
    with serving(tiny(family), volatile=("^Current time",)) as served:
        why(served, send(served, "hi", system=clocked("10:01")))
        again = send(served, "hi", system=clocked("10:02"), temperature=0)
        assert why(served, again)["cause"] == "hit"
        onward = send(served, "hi", again.choices[0].message.content, "more", system=clocked("10:03"))
        assert why(served, onward)["cause"] == "hit"
        why(served, send(served, "hi", system=clocked("10:04") + "\nMood: good\n" + words(900)))
        edited = why(served, send(served, "hi", system=clocked("10:05") + "\nMood: bad\n" + words(900)))
        assert (edited["message"], edited["line"], edited["after"]) == (1, 5, "Mood: bad")
        assert edited["fix"].endswith("--volatile '^Mood:'")


def test_a_templates_new_date_is_told_from_a_changed_prompt(tmp_path):
    with serving(random_model(tmp_path / "dated", template="Today is {{ today }}.\n" + CHATML)) as served:
        for day in ("2026-01-09", "2026-01-10"):
            reply = send(served, words(200), extra_body={"chat_template_kwargs": {"today": day}})
        assert why(served, reply)["cause"] == "date"


def test_the_next_turn_is_prefilled_while_idle(tmp_path):
    answer = words(200, 5)
    with serving(puppet(tmp_path / "model", f"Hmm.\n</think>\n\n{answer}", QWEN_XML, QWEN_MARKERS)) as served:
        first = send(served, "Question?", max_tokens=500)
        assert first.choices[0].message.content == answer
        eventually(lambda: served.status()["totals"]["prefilled_tokens"] > first.usage.prompt_tokens + 200)
        second = send(served, "Question?", answer, "More?")
        assert second.usage.prompt_tokens - second.usage.prompt_tokens_details.cached_tokens < 40
        assert why(served, second)["cause"] == "hit"
        assert len(served.status()["recent"]) == 2


def test_idle_prefill_gives_way_to_a_real_request(tiny, rigs):
    rig = rigs(tiny())
    rig.ask("Load the model.")
    idle = rig.submit(words(3000), max_tokens=0)
    idle.request.background = True
    rig.step_until(lambda: idle.computed)
    done, real = idle.computed, rig.ask("hello")
    assert (idle.final.reason, idle.computed, len(real.tokens)) == ("cancelled", done, 6)


def test_a_line_added_to_an_early_message_is_shown_though_the_checkpoint_cost_more(tiny):
    with serving(tiny("hybrid")) as served:
        send(served, words(600), "two", "three", "four", "five")
        found = why(served, send(served, words(600) + "\nAnd this.", "two", "three", "four", "five"))
    assert (found["cause"], found["message"], found["line"]) == ("changed", 1, 2)
    assert "And this." in found["after"] and "Append" in found["fix"]


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize(("last", "line"), [("Time: 12:02", 2), ("Time: 12:01\nBe brief.", 3)])
def test_a_change_at_the_very_end_of_the_system_text_is_shown(tiny, family, last, line):
    with serving(tiny(family)) as served:
        send(served, "hi", system=f"{words(900)}\nTime: 12:01")
        found = why(served, send(served, "hi", system=f"{words(900)}\n{last}"))
    assert (found["cause"], found["message"], found["line"]) == ("changed", 1, line)


def test_files_swapped_after_a_long_one_are_not_blamed_on_the_checkpoint(tiny):
    with serving(tiny("hybrid")) as served:
        send(served, f"{words(1000)}\n{words(150, 1)}\n{words(150, 2)}")
        assert "same order" in why(served, send(served, f"{words(1000)}\n{words(150, 2)}\n{words(150, 1)}"))["fix"]


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_swapped_files_are_the_last_miss_and_have_a_time(tiny, family):
    one, other = words(400, 1), words(400, 2)
    with serving(tiny(family)) as served:
        for now in ("10:01", "10:02"):
            send(served, "hi", system=clocked(now))
        why(served, send(served, f"{one}\n\n{other}", system="Be brief."))
    with serving(tiny(family)) as served:
        reply = send(served, f"{other}\n\n{one}", system="Be brief.")
        found = served.owner.get("/omlx/cache/why")
    assert reply.id.endswith(found["id"]) and abs(found["time"] - time.time()) < 300
    assert (found["cause"], found["message"], "same order" in found["fix"]) == ("changed", 2, True)
    assert " ago\n" in CliRunner().invoke(main, ["cache", "why"]).stdout


@pytest.mark.parametrize("systems", [(None, "Be brief."), ("Be brief.", None)])
@pytest.mark.parametrize("default", ["", "<|im_start|>system\nYou are a model.<|im_end|>\n"])
def test_a_first_system_message_is_not_blamed_on_tools(tmp_path, systems, default):
    template = "{% if messages[0].role != 'system' %}" + default + "{% endif %}" + CHATML
    with serving(random_model(tmp_path / "model", template=template)) as served:
        found = [why(served, send(served, "hi", system=system)) for system in systems][-1]
    assert "tool" not in found["summary"] + found["fix"]
    assert found["cause"] == "new" or (default and not systems[1])


@pytest.mark.parametrize("template", [CHATML, HERMES, QWEN_XML], ids=["described", "hermes", "qwen"])
def test_the_tool_that_changed_is_named(tmp_path, template):
    def named(**changes):
        about = {"edit": "Edits.", "read": "Reads.", "write": "Writes."} | changes
        tools = [{"type": "function", "function": {"name": n, "description": d}} for n, d in about.items() if d]
        found = why(served, send(served, "hi", system="Be brief.", tools=tools))
        return found["tool"], found["summary"].partition(f"{found['tool']!r} ")[2]

    with serving(random_model(tmp_path / "model", template=template)) as served:
        named()
        for name in ("write", "read", "edit"):
            assert named(**{name: "Does more."}) == (name, "is new or has changed.")
        assert named(grep="Searches.") == ("grep", "was added.")
        assert named(read=None)[0] in ("read", "grep")
        named(edit="Edits a file.")
        assert named(edit="Edits a file.", write=None) == ("write", "was removed or renamed.")
