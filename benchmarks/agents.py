"""Run real coding agents through `omlx launch`, and report how much of each prompt came from the cache.

    sudo -E env "PATH=$PATH" python benchmarks/agents.py [AGENT ...] [--dense] [--template FILE]

The agents must be on PATH. They run on Linux, in a network namespace that has only loopback, with a scratch home.
The model is a scripted hybrid that calls the agent's shell tool, and ends once it has seen a result. Each agent does
that task, takes a follow-up, and does it again in a new session. Each of the three gets a new server, so the first
request of the last two is restored from disk. Exits 1 if a task fails, or a turn reuses under 95% of the one before.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

OMLX = str(Path(sys.executable).with_name("omlx"))
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND, RESULT, ENDING = "expr 1234 + 4321 | tee sum", "5555", "All finished."
MIN_REUSE = 0.95

# For each agent: its shell tool and that tool's parameter, its arguments, and the flag that resumes a session.
AIDER = "--yes-always --no-analytics --no-check-update --no-show-release-notes --no-gitignore --no-pretty"
AGENTS = {
    "claude": ("Bash command", "--allowedTools=Bash {resume} -p", "--continue"),
    "codex": ("exec_command cmd", "exec --sandbox workspace-write {resume}", "resume --last"),
    "opencode": ("bash command", "run {resume}", "--continue"),
    "openclaw": ("exec command", "agent --local --session-id {session} --message", ""),
    "pi": ("bash command", "{resume} -p", "--continue"),
    "aider": ("", AIDER + " {resume} --message", "--restore-chat-history"),
}
RUNS = [("task", "a", "Run the sum."), ("follow-up", "a", "Is that all?"), ("new session", "b", "Add them up, please.")]


def build_model(folder, tool, options):
    """Build a model with two one-token replies. An attention head selects the second once it finds a tool result."""
    from omlx.core import devices

    devices.prepare()
    import mlx.core as mx
    from huggingface_hub import hf_hub_download
    from tokenizers import AddedToken, Tokenizer

    from support import models, templates

    ending = f"I saw it.\n</think>\n\n{ENDING}"
    call = "I will run it.\n</think>\n\n<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n"
    replies = [call.format(*tool.split(), COMMAND) + "</tool_call>" if tool else f"{ending} ", ending]
    layout = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
    words = layout["model"]["vocab"]
    first, second = (words.setdefault("".join(models.GLYPHS[b] for b in each.encode()), len(words)) for each in replies)
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in templates.QWEN_MARKERS])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 131072}
    config = {**models.BASE, **models.FAMILIES["dense" if options.dense else "hybrid"], **sizes}
    weights = {name: mx.full(w.shape, float("norm" in name)) for name, w in models.initial_weights(config).items()}

    def weight(part):
        return next(array for name, array in weights.items() if name.endswith(f"{part}.weight"))

    is_prompt, is_reply, is_result, saw_result = range(4)
    weight("embed_tokens")[:, is_prompt] = 1
    weight("embed_tokens")[tokenizer.token_to_id("<tool_response>"), is_result] = 1
    for token in (first, second):
        weight("embed_tokens")[token, is_prompt], weight("embed_tokens")[token, is_reply] = 0, 1e9
    # With zero queries, the head averages over the prompt. Its output outweighs any token except a reply.
    weight("v_proj")[0, is_result], weight("o_proj")[saw_result, 0] = 1, 1e6
    for token, axis in ((first, is_prompt), (second, saw_result), (models.END, is_reply)):
        weight("lm_head")[token, axis] = 8
    template = options.template.read_text() if options.template else templates.QWEN_XML
    return models.save(folder, config, weights, tokenizer, template)


def make_project(folder, env):
    folder.mkdir()
    (folder / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    for name in ("AGENTS.md", "CLAUDE.md"):
        (folder / name).write_text("Keep changes small.\n")
    for step in ("init -q", "config user.name Test", "config user.email test@example.invalid", "add .", "commit -qm a"):
        subprocess.run(["git", *step.split()], cwd=folder, env=env, check=True)


def measure(agent, scratch, options):
    """Run an agent's three sessions and print a row for each request. Return whether all of them passed."""
    tool, arguments, resume = AGENTS[agent]
    model, home = build_model(scratch / "scripted", tool, options), scratch / "home"
    home.mkdir()
    env = {"HOME": str(home), "OMLX_HOME": str(scratch / "omlx"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    make_project(project := scratch / "project", env)
    log, previous, passed = scratch / "omlx/logs/omlx.log", 0, True
    for name, session, prompt in RUNS:
        words = arguments.format(resume=resume * (name == "follow-up"), session=session).split()
        command = [OMLX, "launch", agent, "--model", str(model), "--", *words, prompt]
        done = subprocess.run(command, cwd=project, env=env, input="", capture_output=True, text=True, timeout=900)
        subprocess.run([OMLX, "stop"], env=env, capture_output=True, check=True)
        # OpenClaw works in a folder of its own.
        output, written = done.stdout + done.stderr, list(scratch.rglob("sum"))
        has_run = [file.read_text().strip() for file in written] == [RESULT]
        for file in written:
            file.unlink()
        if done.returncode or ENDING not in output or has_run != bool(tool and name != "follow-up"):
            print(f"{agent} failed its {name}, with exit code {done.returncode}:\n{output[-3000:]}")
            return False
        requests = [(int(a), int(b)) for a, b in re.findall(r"prompt (\d+), cached (\d+)", log.read_text())]
        log.unlink()
        previous *= name == "follow-up"
        for total, cached in requests:
            is_title = total < max(requests)[0] / 2
            reuse = f"{min(1, cached / previous):.1%}" if previous and not is_title else ""
            print(f"{agent:9} {'title' if is_title else name:12} {total:7} {cached:7} {total - cached:9} {reuse:>11}")
            if not is_title:
                # Aider rewrites the end of each prompt.
                passed &= cached >= MIN_REUSE * previous or agent == "aider"
                previous = total
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*", metavar="AGENT", default=list(AGENTS), help=", ".join(AGENTS))
    parser.add_argument("--template", type=Path, help="a chat template with Qwen3.5's tool calls; default: the tests'")
    parser.add_argument("--dense", action="store_true", help="use a full-attention model instead of the hybrid")
    options = parser.parse_args()
    if unknown := set(options.agents) - set(AGENTS):
        parser.error(f"no such agent: {', '.join(unknown)}")
    if os.getpid() != 1:
        from huggingface_hub import hf_hub_download

        hf_hub_download(TOKENIZER, "tokenizer.json")
        isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, *sys.argv]
        os.execvpe("unshare", isolated, os.environ | {"HF_HUB_OFFLINE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network has more than loopback, so no agent is run.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print(f"{'AGENT':9} {'RUN':12} {'PROMPT':>7} {'CACHED':>7} {'COMPUTED':>9} {'OF PREVIOUS':>11}")
    passed = True
    for agent in options.agents:
        with tempfile.TemporaryDirectory() as scratch:
            passed &= measure(agent, Path(scratch), options)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
