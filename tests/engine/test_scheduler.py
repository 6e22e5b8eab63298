from types import SimpleNamespace

from omlx.core.engine.scheduler import PAUSE_SECONDS, Batch, Prefill, Scheduler


def turns(prompt_lengths, chunk_seconds, num_turns):
    """P for a chunk of prefill and D for a step of decoding, which takes 10 ms, beside one running batch."""
    model, scheduler = SimpleNamespace(weights="w"), Scheduler(8, 16)
    scheduler.batches = [Batch(model)]
    scheduler.prefilling = [
        SimpleNamespace(model=model, num_remaining=length, passed_over=0, background=False, number=number)
        for number, length in enumerate(prompt_lengths)
    ]
    chosen = ""
    for _ in range(num_turns):
        step = scheduler.choose()
        chosen += "P" if isinstance(step, Prefill) else "D"
        if isinstance(step, Prefill):
            step.request.num_remaining -= step.max_tokens
            scheduler.prefilling = [request for request in scheduler.prefilling if request.num_remaining > 0]
        scheduler.record(step, chunk_seconds if isinstance(step, Prefill) else 0.01)
    return chosen


def test_a_long_prefill_shares_the_time_evenly():
    assert turns([1000], 0.025, 8) == "PDDDPDDD"


def test_short_prompts_go_first_but_keep_no_batch_waiting_long():
    assert turns([10] * 6, PAUSE_SECONDS / 5, 8) == "PPPDPPPD"
