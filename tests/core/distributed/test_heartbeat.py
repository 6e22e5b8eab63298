from types import SimpleNamespace

import pytest

from omlx.core.distributed import heartbeat


@pytest.mark.parametrize(
    ("waits", "has_timed_out"), [([None] * 20, True), ([*[None] * 19, b"\n", *[None] * 19, b""], False)]
)
def test_only_unbroken_silence_times_out(monkeypatch, waits, has_timed_out):
    """Each of `waits` is what one wait finds in the pipe."""
    left, reads = iter(waits), (data for data in waits if data is not None)
    monkeypatch.setattr(heartbeat, "select", SimpleNamespace(select=lambda *_: [next(left) is not None]))
    monkeypatch.setattr(heartbeat, "os", SimpleNamespace(read=lambda *_: next(reads)))
    assert heartbeat.wait_for_silence(0) == has_timed_out
    assert not list(left)


def test_only_one_long_operation_is_a_stall(monkeypatch):
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(sleep=lambda _: None))
    pending = iter([*[None] * 50, *range(50), *["slow"] * 20, *["stalled"] * 21])
    heartbeat.wait_for_stall(lambda: next(pending))
    assert not list(pending)
