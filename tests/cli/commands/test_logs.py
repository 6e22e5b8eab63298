import json
import logging
import subprocess

import pytest

from omlx.core import paths
from omlx.server import logs
from support.server import OMLX, serving

log = logging.getLogger("omlx.test")


@pytest.fixture(autouse=True)
def small_log(monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 2000)
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure("trace", to_file=True, to_terminal=False)
    yield
    logging.getLogger("omlx").setLevel(logging.NOTSET)
    for handler in logging.root.handlers:
        handler.close()


def count(numbers):
    for number in numbers:
        log.info("line %d", number)


def numbers_in(lines):
    return [int(line.split()[-1]) for line in lines]


def test_the_end_is_read_across_rotation_and_every_file_is_private(cli):
    count(range(300))
    assert [file.stat().st_mode & 0o777 for file in paths.log_file().parent.iterdir()] == [0o600] * 3
    assert numbers_in(cli("logs", "-n", 110).stdout.splitlines()) == list(range(190, 300))
    assert cli("logs", "-n", 0).stdout == ""
    assert json.loads(cli("logs", "-n", 1, "--json").stdout)["message"] == "line 299"


def test_following_loses_and_repeats_nothing():
    count([0])
    lines = logs.read(1, follow=True)
    assert numbers_in([next(lines)]) == [0]
    # The log rotates zero, one and two times between two reads.
    for numbers in (range(1, 5), range(5, 70), range(70, 180)):
        count(numbers)
        assert numbers_in(next(lines) for _ in numbers) == list(numbers)
    paths.log_file().write_text("emptied 7\n")
    assert next(lines) == "emptied 7"


def test_following_prints_at_once_and_as_text():
    count([0])
    with subprocess.Popen([OMLX, "logs", "-f"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().endswith("line 0\n")
            log.info("\x1b[2J")
            assert process.stdout.readline().endswith("\\x1b[2J\n")
        finally:
            process.terminate()


def test_a_request_leaves_a_line_with_no_prompt_and_no_key(cli, tiny):
    prompt = "my private plans"
    with serving(tiny(), api_key="hunter2") as served:
        client = served.openai.with_options(api_key="hunter2")
        reply = client.chat.completions.create(model="", messages=[{"role": "user", "content": prompt}], max_tokens=2)
    log.error("Request failed", exc_info=KeyError(prompt))
    shown = cli("logs").stdout
    assert f"prompt {reply.usage.prompt_tokens}," in shown and "KeyError" in shown
    assert prompt not in shown and "hunter2" not in shown
