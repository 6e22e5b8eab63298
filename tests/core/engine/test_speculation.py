import random
import shutil
from types import SimpleNamespace

import pytest

from omlx.core.cache.keys import as_tokens
from omlx.core.engine.model_runner import ModelRunner
from omlx.core.engine.request import Request
from omlx.core.engine.speculation import BatchSpeculation, SpeculationController, ngram_draft
from omlx.core.engine.step import Row
from omlx.core.types.conversation import Prompt
from omlx.core.types.sampling import SamplingParams
from support.engine import conversation, force_speculation, words
from support.models import FEW_TOKENS, random_model
from support.server import serving

FAMILIES = ["dense", "window", "hybrid", "listed", "chunked"]
SAMPLINGS = [{}, {"temperature": 3.0, "seed": 3}, {"temperature": 3.0, "seed": 4, "frequency_penalty": 0.3}]


@pytest.fixture(autouse=True)
def always_speculate(request, monkeypatch):
    if "controller" not in request.node.name:
        force_speculation(monkeypatch)


def test_the_ngram_draft_is_what_followed_the_longest_match():
    tokens = as_tokens([1, 2, 3, 4, 5, 6, 70, 71, 9, 4, 5, 6, 80, 81, 4, 5])
    assert ngram_draft(tokens, 2) == []
    tokens.append(6)
    assert ngram_draft(tokens, 2) == [80, 81]
    tokens.extend([1, 2, 3, 4, 5, 6])
    assert ngram_draft(tokens, 2) == [70, 71]
    assert ngram_draft(as_tokens([9, 1, 2, 1, 2, 1]), 5) == [2, 1, 2, 1, 2]
    # These have the same bytes, but across the borders of tokens.
    assert ngram_draft(as_tokens([0x0100, 0x0200, 0x0300, 0x0400, 1, 2, 3]), 2) == []


@pytest.mark.parametrize("num_rows", [1, 8])
@pytest.mark.parametrize(("num_accepted", "least", "most"), [(0, 1.0, 1.02), (3, 0, 0.7)])
def test_the_controller_backs_off_when_speculation_does_not_pay(num_rows, num_accepted, least, most):
    model = SimpleNamespace(memory=SimpleNamespace(max_positions=8))
    requests = [Request(model, Prompt([1]), None, SamplingParams(), 10**6) for _ in range(num_rows)]
    speculation, seconds, num_tokens = BatchSpeculation(), 0, 0
    for request in requests:
        request.can_draft = True
    while num_tokens < 2000 * num_rows:
        chosen = speculation.choose(requests)
        rows = {
            r: (Row(r.id, 0, 1, draft_tokens=[0] * 4 * (r in chosen)), num_accepted * (r in chosen)) for r in requests
        }
        # A pass takes longer for each row that it verifies.
        took = 1.3 + 1.2 * len(chosen) / num_rows if chosen else 1
        speculation.record(rows, took, was_overlapped=not chosen)
        seconds, num_tokens = seconds + took, num_tokens + num_rows + num_accepted * len(chosen)
    assert least < seconds * num_rows / num_tokens < most


def test_the_controller_trusts_a_short_match_only_after_copying_or_saving_up():
    tokens, controller = as_tokens([1, 2, 3, 4, 5, 6, 7, 9, 4, 5, 6]), SpeculationController()
    assert not ngram_draft(tokens, 1, controller.ngram_lengths)
    assert ngram_draft(tokens + as_tokens(range(1, 7)), 1, controller.ngram_lengths) == [7]
    for num_accepted, credit, expected in ((2, 0, [7]), (1, 0.9, []), (0, 0.2, [7])):
        controller.adapt_width(4, num_accepted)
        controller.credit(credit)
        assert ngram_draft(tokens, 1, controller.ngram_lengths) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_changes_no_token_and_leaves_a_true_cache(tiny, rigs, family):
    rig, plain = rigs(tiny(family)), rigs(tiny(family), no_cache=True, no_speculation=True)
    num_drafted = num_accepted = 0
    for sampling in SAMPLINGS:
        run, expected = (each.ask(words(230), 50, logit_bias=FEW_TOKENS, **sampling) for each in (rig, plain))
        assert run.tokens == expected.tokens
        assert run.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        assert expected.request.num_drafted == 0
        num_drafted, num_accepted = num_drafted + run.request.num_drafted, num_accepted + run.request.num_accepted
    assert 0 < num_accepted < num_drafted
    rig.restart()
    following, expected = (each.ask([*run.request.tokens, 70]) for each in (rig, plain))
    assert (following.cached, following.tokens) == (230 + 49, expected.tokens)


@pytest.mark.parametrize("family", [*FAMILIES[:4], "latent"])
def test_others_may_join_a_speculating_request_at_any_step(tiny, rigs, family):
    rig, options = rigs(tiny(family)), {"logit_bias": FEW_TOKENS, "temperature": 3.0, "seed": 1}
    run = rig.submit(words(60), 120, **options)
    for length in range(20, 110, 9):
        rig.step_until(lambda length=length: len(run.tokens) >= length)
        rig.submit("short", 3)
    rig.finish()
    assert run.request.num_drafted > 0
    assert run.tokens == rigs(tiny(family), no_speculation=True).ask(words(60), 120, **options).tokens


@pytest.mark.parametrize(("family", "draft"), [("dense", "dense"), ("hybrid", "hybrid"), ("window", "hybrid")])
def test_a_draft_model_changes_no_token_and_its_prompt_is_cached(tiny, rigs, tmp_path, family, draft):
    folder = shutil.copytree(tiny(draft), tmp_path / "draft")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("32768", "32000"))
    rig, question = rigs(tiny(family), draft_model=folder), conversation(words(600))
    run = rig.ask(question, 60)
    assert run.tokens == rigs(tiny(family), no_cache=True, no_speculation=True).ask(question, 60).tokens
    assert run.final.usage.acceptance_rate > 0.7 if family == draft else run.final.usage.acceptance_rate < 0.5
    rig.restart()
    found = rig.worker.loader.load(rig.model()).proposers[-1].cache.match_prefix(run.request.tokens)
    assert found.length >= run.request.prompt.history_end


@pytest.mark.parametrize(
    ("family", "draft"), [("dense", None), ("window", None), ("hybrid", None), ("hybrid", "hybrid")]
)
def test_a_batch_verifies_the_draft_tokens_of_all_its_rows(tiny, rigs, monkeypatch, family, draft):
    rig, widest = rigs(tiny(family), draft_model=draft and tiny("window")), []
    plain = rigs(tiny(family), no_cache=True, no_speculation=True)

    def forward(runner, step, usual=ModelRunner.forward):
        widest.append(sum(bool(row.draft_tokens) for row in step.rows))
        return usual(runner, step)

    monkeypatch.setattr(ModelRunner, "forward", forward)
    asked = [(words(60 + 70 * n, n), 60, {"logit_bias": FEW_TOKENS, **each}) for n, each in enumerate(SAMPLINGS)]
    runs = [rig.submit(prompt, length, **sampling) for prompt, length, sampling in asked]
    rig.finish()
    assert max(widest) == 3
    for run, (prompt, length, sampling) in zip(runs, asked, strict=True):
        expected = plain.ask(prompt, length, **sampling)
        assert run.tokens == expected.tokens
        assert run.logprobs == pytest.approx(expected.logprobs, abs=2e-3)


def test_a_short_prompt_joins_the_batch_of_a_recurrent_draft_model(tiny, rigs):
    rig = rigs(tiny(), draft_model=tiny("hybrid"))
    first = rig.submit(words(40), 200, temperature=1.0, seed=1)
    rig.step_until(lambda: first.request.num_drafted)
    second = rig.submit("Hi", 12, temperature=1.0, seed=1)
    rig.step_until(lambda: second.request.outcome)
    assert second.request.num_drafted and not (first.request.no_batching or second.request.no_batching)


def test_usage_and_status_show_the_acceptance_rate(tiny, tmp_path):
    with serving(tiny(), draft_model=random_model(tmp_path / "twin")) as served:
        messages = [{"role": "user", "content": "hi"}]
        usage = served.openai.chat.completions.create(
            model="default", messages=messages, max_tokens=40, temperature=0
        ).usage
        details, totals = usage.completion_tokens_details, served.status()["totals"]
    drafted = details.accepted_prediction_tokens + details.rejected_prediction_tokens
    assert usage.acceptance_rate == pytest.approx(details.accepted_prediction_tokens / drafted, abs=1e-3)
    assert (totals["accepted_tokens"], totals["drafted_tokens"]) == (details.accepted_prediction_tokens, drafted)
    assert details.accepted_prediction_tokens > 20


@pytest.mark.parametrize(("family", "has_draft"), [("dense", False), ("hybrid", False), ("dense", True)])
def test_with_a_seed_neither_the_clock_nor_the_cache_moves_the_controller(tiny, rigs, monkeypatch, family, has_draft):
    """Steps of the same shapes round alike, in any type."""
    rig, noise, steps = rigs(tiny(family), draft_model=tiny("window") if has_draft else None), random.Random(0), []
    monkeypatch.setattr(rig.scheduler, "_clock", lambda: noise.random() * 100)

    def forward(runner, step, usual=ModelRunner.forward):
        steps.append(step.rows[0].start + step.rows[0].num_positions)
        return usual(runner, step)

    monkeypatch.setattr(ModelRunner, "forward", forward)
    shapes = []
    for _ in range(3):
        run = rig.submit(conversation(words(260)), 260, logit_bias=FEW_TOKENS, temperature=1.0, seed=3, is_seeded=True)
        rig.finish()
        ends = [end for end in steps if end >= run.request.num_prompt - 1]
        shapes.append((ends[ends.index(run.request.num_prompt) :], run.request.num_drafted, run.logprobs))
        steps.clear()
    assert shapes[0] == shapes[1] == shapes[2] and run.request.num_drafted and run.cached
