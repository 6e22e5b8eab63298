"""Prediction heads: their arithmetic, their layouts on disk, and the commands.

support/head_reference.py made the expected outputs with transformers, and says how.
"""

import json
import logging
import shutil

import mlx.core as mx
import pytest
from click.testing import CliRunner
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from omlx.cli.main import main
from omlx.core.engine import gemma_proposer
from omlx.core.engine.step import DraftRequest
from omlx.core.models import catalogue, discovery, heads
from omlx.core.models.adapter import adapt
from omlx.core.models.info import describe
from omlx.core.models.qwen_head import load_qwen_head
from support import head_reference
from support.head_reference import NUM_GUESSES, TOKENS, seeded
from support.heads import write_head
from support.models import CHATML, byte_tokenizer, save
from support.server import serving

pytestmark = pytest.mark.usefixtures("user")

CASES = json.loads(head_reference.FILE.read_text())
# The means of the seven norms as Qwen stores them, like those reported of its own heads.
RAW_NORMS = {
    "pre_fc_norm_embedding": -0.73,
    "pre_fc_norm_hidden": -0.51,
    "layers.0.input_layernorm": 0.04,
    "layers.0.post_attention_layernorm": 0.87,
    "layers.0.self_attn.q_norm": 0.77,
    "layers.0.self_attn.k_norm": 0.74,
    "norm": 1.27,
}
LAYER_NORMS = [name for name in RAW_NORMS if name.startswith("layers")]


def omlx(*args):
    return CliRunner().invoke(main, list(map(str, args)))


def shown(*args):
    facts = json.loads(omlx("show", *args, "--json").stdout)
    return facts["prediction_head"], facts["why_no_head"]


def weights_of(shapes):
    return {name: mx.array(seeded(name, shape)) for name, shape in shapes.items()}


def write_model(folder, case, weights=None):
    return save(folder, CASES[case]["config"], weights or weights_of(CASES[case]["shapes"]), byte_tokenizer(), CHATML)


def converted(folder, case="dense"):
    """Write the model as mlx-lm converts it, without its head. Returns the head's raw tensors, without their prefix."""
    raw = weights_of(CASES[case]["shapes"])
    model, _ = load_model(write_model(folder, case, raw))
    write_model(folder, case, dict(tree_flatten(model.parameters())))
    return {name.removeprefix("mtp."): array for name, array in raw.items() if name.startswith("mtp.")}


def with_ones(head, names=RAW_NORMS):
    return {name: array + (name.removesuffix(".weight") in names) for name, array in head.items()}


def alone(folder, head, case="dense"):
    return write_head(folder, CASES[case]["config"] | {"model_type": "qwen3_5_mtp"}, head)


def loaded(folder, head_folder=None):
    info = describe(folder)
    return load_qwen_head(heads.stand_alone(describe(head_folder)) if head_folder else heads.find_head(info, []), info)


def outputs(folder, head):
    model, tokens = adapt(load_model(folder)[0]), mx.array([TOKENS])
    hidden = head(model.embed(tokens[:, 1:]), model.run(tokens[:, :-1], model.make_cache())[None])[0]
    return hidden[-1].tolist(), model.head(hidden).argmax(-1).tolist()


def quantised(weights):
    result = dict(weights)
    for name, array in weights.items():
        if array.ndim > 1 and name.endswith(".weight"):
            parts = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
            result.update(zip(parts, mx.quantize(array, 32, 8), strict=True))
    return result


@pytest.mark.parametrize("case", ["dense", "experts"])
def test_qwens_head_equals_transformers(tmp_path, case):
    folder = write_model(tmp_path / "raw", case)
    hidden, guesses = outputs(folder, loaded(folder))
    assert hidden == pytest.approx(CASES[case]["hidden"], abs=2e-4) and guesses == CASES[case]["guesses"]


@pytest.mark.parametrize("layout", ["one by one", "quantised"])
def test_experts_load_in_their_other_layouts(tmp_path, rigs, layout):
    head = with_ones(converted(tmp_path / "model", "experts"))
    gate, up = mx.split(head.pop("layers.0.mlp.experts.gate_up_proj"), 2, axis=1)
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": head.pop("layers.0.mlp.experts.down_proj")}
    if layout == "quantised":
        head = quantised(head | {f"layers.0.mlp.switch_mlp.{name}.weight": each for name, each in stacks.items()})
    else:
        head |= {f"layers.0.mlp.experts.{n}.{name}.weight": each[n] for name, each in stacks.items() for n in range(4)}
    hidden, _ = outputs(tmp_path / "model", loaded(tmp_path / "model", alone(tmp_path / "head", head, "experts")))
    assert hidden == pytest.approx(CASES["experts"]["hidden"], abs=0.15 if layout == "quantised" else 2e-4)
    assert rigs(tmp_path / "model", draft_model=tmp_path / "head").ask(TOKENS, 8).request.num_drafted


@pytest.mark.parametrize(
    ("place", "prefix", "added"),
    [
        ("raw shards", "mtp.", []),
        ("alone", "", RAW_NORMS),
        ("alone", "mtp.", []),
        ("model-mtp.safetensors", "language_model.mtp.", RAW_NORMS),
        ("model-mtp.safetensors", "language_model.mtp.", [*LAYER_NORMS, "norm"]),
        ("mtp.safetensors", "mtp.", []),
        ("mtp.safetensors", "", RAW_NORMS),
        ("mtp.safetensors", "mtp.", RAW_NORMS.keys() - LAYER_NORMS),
    ],
)
def test_each_norm_gets_its_one_exactly_once(tmp_path, place, prefix, added):
    folder, head_folder = tmp_path / "model", None
    raw = converted(folder)
    raw |= {f"{name}.weight": mx.full(raw[f"{name}.weight"].shape, mean) for name, mean in RAW_NORMS.items()}
    stored = {prefix + name: array for name, array in with_ones(raw, added).items()}
    if place == "raw shards":
        write_model(folder, "dense", weights_of(CASES["dense"]["shapes"]) | stored)
    elif place == "alone":
        head_folder = alone(tmp_path / "head", stored)
    else:
        mx.save_safetensors(str(folder / place), stored)
    found = dict(tree_flatten(loaded(folder, head_folder).parameters()))
    means = {name: found[f"{name}.weight"].mean().item() - 1 for name in RAW_NORMS}
    assert means == pytest.approx(RAW_NORMS, abs=1e-5)


@pytest.mark.parametrize(("case", "is_quantised"), [("gemma", False), ("ordered", False), ("ordered", True)])
def test_gemmas_assistant_equals_transformers(tmp_path, rigs, monkeypatch, case, is_quantised):
    weights, states = weights_of(CASES[case]["head_shapes"]), []
    head = write_head(tmp_path / "head", CASES[case]["head_config"], quantised(weights) if is_quantised else weights)

    def recording(requests, guess, *args, usual=gemma_proposer.draft_in_turn):
        return usual(requests, lambda *inputs: states.append(guess(*inputs)) or states[-1], *args)

    monkeypatch.setattr(gemma_proposer, "draft_in_turn", recording)
    rig = rigs(write_model(tmp_path / "model", case), draft_model=head)
    run = rig.submit(TOKENS, 8)
    rig.step_until(lambda: run.tokens)
    proposer = rig.worker.pool.runner(rig.model()).proposers[-1]
    (draft,) = proposer.propose([DraftRequest(run.request.id, run.request.tokens, NUM_GUESSES)]).values()
    assert draft.tokens == CASES[case]["guesses"] and 0 < draft.token_cost < 1
    assert states[-1][1][0].tolist() == pytest.approx(CASES[case]["hidden"], abs=0.15 if is_quantised else 2e-4)


def test_a_head_in_the_folder_is_used_unasked_unless_something_else_is_asked_for(tmp_path):
    folder = write_model(tmp_path / "raw", "dense")
    head = alone(tmp_path / "head", with_ones(converted(tmp_path / "bare")))
    assert "Prediction head  the mtp tensors in its shards" in omlx("show", folder).stdout
    assert shown(folder, "--draft-model", head) == ("head", None)
    assert shown(folder, "--draft-model", tmp_path / "bare") == (None, "The draft model takes its place.")
    assert shown(folder, "--no-speculation") == (None, "Speculation is off.")
    assert "no mtp tensors" in shown(tmp_path / "bare")[1]


@pytest.mark.parametrize(("damage", "cause"), [("cut", "short of"), ("missing", "fc.weight"), ("shape", "fc.weight")])
def test_a_bad_head_is_a_warning_in_the_folder_and_an_error_when_given(tmp_path, rigs, caplog, damage, cause):
    folder = tmp_path / "model"
    head = converted(folder)
    fc = head.pop("fc.weight")
    head |= {"cut": {"fc.weight": fc}, "missing": {}, "shape": {"fc.weight": fc[:32]}}[damage]
    file = alone(tmp_path / "head", head) / "model.safetensors"
    file.write_bytes(file.read_bytes()[: -100 if damage == "cut" else None])
    shutil.copy(file, folder / "mtp.safetensors")
    with caplog.at_level(logging.WARNING):
        assert len(rigs(folder).ask(TOKENS, 4).tokens) == 4
    assert "runs without its prediction head" in caplog.text and cause in caplog.text
    assert cause in shown(folder)[1]
    refused = omlx("show", folder, "--draft-model", file.parent)
    assert refused.exit_code == 1 and cause in refused.stderr


def test_a_head_serves_only_its_own_model(tmp_path, copy_model):
    models = tmp_path / "models"
    head, other = alone(models / "head", with_ones(converted(models / "qwen"))), copy_model(models / "other")
    assert "does not fit 'other': it is for Qwen3.5" in omlx("show", other, "--draft-model", head).stderr
    result = omlx("run", head, "Hi", "--local")
    assert result.exit_code == 1 and "is a prediction head" in result.stderr and "--draft-model" in result.stderr
    listed = {
        row["name"]: (row["kind"], row["problem"])
        for row in json.loads(omlx("ls", "--model-dir", models, "--json").stdout)
    }
    assert listed["head"] == ("head", None)
    with serving(models / "qwen", draft_model=head, model_dir=(models,)) as served:
        assert [model.id for model in served.openai.models.list()] == ["qwen", "other"]
        for name in ("qwen", "other"):
            reply = served.openai.chat.completions.create(
                model=name, messages=[{"role": "user", "content": "Hi"}], max_tokens=8, temperature=0
            )
            assert reply.usage.completion_tokens == 8
        status = served.status()
    assert status["totals"]["drafted_tokens"] and status["decoding"]["draft_model"] == "head"


def test_a_catalogue_model_is_pulled_and_removed_with_its_head(hub, tmp_path):
    entry = catalogue.CATALOGUE["qwen"][1]
    head = alone(tmp_path / "head", with_ones(converted(tmp_path / "model")))
    hub.publish(entry.hub_id, tmp_path / "model")
    result = omlx("pull", entry.hub_id)
    assert result.exit_code == 0 and "runs without its prediction head" in result.stderr
    assert f"omlx pull {entry.head}" in shown("qwen")[1]
    hub.publish(entry.head, head)
    assert omlx("pull", entry.hub_id).exit_code == 0
    assert shown("qwen") == shown("9b") == (entry.head, None)
    removed = json.loads(omlx("rm", entry.hub_id, "--yes", "--json").stdout)
    assert [each["name"] for each in removed] == [entry.hub_id, entry.head] and not discovery.scan([])


def test_a_head_beside_the_shards_is_pulled_and_removed(hub, tmp_path):
    folder = tmp_path / "models" / "qwen"
    mx.save_safetensors(str(folder / "mtp.safetensors"), converted(folder))
    hub.publish("acme/headed", folder)
    assert omlx("pull", "acme/headed").exit_code == 0 and shown("acme/headed") == ("mtp.safetensors", None)
    assert omlx("rm", "qwen", "--yes", "--model-dir", folder.parent).exit_code == 0 and not folder.exists()
