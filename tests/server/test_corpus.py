"""Replies in real templates' own formats, said by puppets and read through the server.

The corpus is no part of the project, so this may skip. It runs one record of each family; TEST_WHOLE_CORPUS=1 runs all.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from support.models import SPECIAL, cut, puppet
from support.protocols import CHAT, PROTOCOLS
from support.server import serving

DATA = Path(__file__).parents[3] / "shared" / "data"


def records():
    every = [json.loads(line) for line in (DATA / "toolcalls.jsonl").read_text().splitlines()] if DATA.exists() else []
    if os.environ.get("TEST_WHOLE_CORPUS"):
        return every
    calling = sorted(every, key=lambda each: (len(each["expected"]["tool_calls"]), bool(each["expected"]["reasoning"])))
    return list({record["family"]: record for record in calling}.values())


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    with serving(model_dir=(folder,), no_cache=True) as served:
        yield folder, served


def recite(folder, record):
    source = (DATA / "templates" / record["template"]).read_text()
    markers = sorted({*re.findall(r"<[|｜][^<>\s]+[|｜]>|</?think>|\[/?[A-Z_]{4,}\]", source)})
    # A marker that is also one of the puppet's own tokens would start it in the middle of its script.
    markers = [marker for marker in markers if marker.encode() not in cut(record["output"])]
    about = puppet(folder, record["output"], source, markers) / "tokenizer_config.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"bos_token": SPECIAL[0]}))


@pytest.mark.parametrize(
    ("number", "record"),
    [pytest.param(*pair, id="{template}-{case}".format(**pair[1])) for pair in enumerate(records())],
)
def test_a_record_is_read(stage, number, record):
    (folder, served), name, wanted = stage, f"record-{number}", record["expected"]
    recite(folder / name, record)
    # Only Chat Completions can pass a template its own options.
    options = record["template_kwargs"]
    protocol = CHAT if options else PROTOCOLS[number % 3]
    body = protocol.body(name, tools=[tool["function"] for tool in record["tools"]], max_tokens=2000)
    body["extra_body"] = {"temperature": 0, "chat_template_kwargs": options}
    said = protocol.ask(served, body, stream=bool(number % 2))
    # Every request looks through the folder.
    shutil.rmtree(folder / name)
    assert (said.reasoning.strip(), said.text.strip()) == (wanted["reasoning"], wanted["content"])
    assert said.calls == [(call["name"], call["arguments"]) for call in wanted["tool_calls"]]
    assert said.end == ("tool_calls" if said.calls else "stop")
