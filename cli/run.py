"""omlx run"""

from pathlib import Path
from typing import Any

import click
import orjson

from omlx.cli import inputs
from omlx.cli.answer import ask, report
from omlx.cli.engine import connection, local_option
from omlx.cli.fetch import ensure_model
from omlx.cli.options import ENGINE_SETTINGS, with_settings
from omlx.cli.output import print_json
from omlx.core.errors import OmlxError
from omlx.core.settings import Settings

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(short_help="Answer a prompt.")
@click.argument("model")
@click.argument("prompt", nargs=-1)
@click.option("-s", "--system", metavar="TEXT", help="System text.")
@click.option("-f", "--file", "files", type=FILE, multiple=True, help="A text file to put before the prompt.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="Stop after this many tokens.")
@click.option("--temperature", type=click.FloatRange(0, 2), metavar="T", help="0 is greedy. Default: the model's.")
@click.option("--seed", type=click.IntRange(-(2**63), 2**64 - 1), metavar="N", help="Makes sampling repeatable.")
@click.option("--think/--no-think", default=None, help="Switch reasoning on or off. It is shown dimmed on stderr.")
@click.option("--schema", type=FILE, help="Make the answer fit this JSON Schema.")
@click.option("-v", "--verbose", is_flag=True, help="Report tokens, cache use and speeds on stderr.")
@click.option("--json", "as_json", is_flag=True, help="Print one object with the text and the usage.")
@local_option
@with_settings(*ENGINE_SETTINGS)
def run(
    model: str,
    prompt: tuple[str, ...],
    system: str | None,
    files: tuple[Path, ...],
    think: bool | None,
    schema: Path | None,
    verbose: bool,
    as_json: bool,
    local: bool,
    settings: Settings,
    **sampling: Any,
) -> None:
    """\b
    omlx run qwen "Why is the sky blue?"
    git diff | omlx run qwen -s "You review code." "Any bugs?"

    Answer a prompt with MODEL: a folder, a hub id, or a short name such as qwen, llama, gemma, gpt-oss or smollm.
    Piped input and files go before the prompt.
    """
    parts = [inputs.read_stdin(), *map(inputs.read_file, files), inputs.from_argument(" ".join(prompt))]
    question = "\n\n".join(part.rstrip("\n") for part in parts if part.strip())
    if not question:
        raise click.UsageError("There is nothing to answer. Give a prompt, pipe one in, or name a file with -f.")
    messages = [{"role": "system", "content": inputs.from_argument(system)}] if system else []
    body = {**sampling, "enable_thinking": think, "messages": [*messages, {"role": "user", "content": question}]}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": _read_schema(schema)}}
    info = ensure_model(model, settings)
    with connection(settings, local) as engine:
        loaded = engine.load(info)
        answer = ask(engine, {**body, "model": str(info.path)}, show=not as_json)
        if as_json:
            print_json({"model": info.name, **answer.as_json()})
        if verbose:
            report(answer, 0 if loaded["was_loaded"] else loaded["seconds"])


def _read_schema(path: Path) -> Any:
    try:
        return orjson.loads(inputs.read_file(path))
    except orjson.JSONDecodeError as error:
        raise OmlxError(f"{path} is not JSON: {error}. --schema takes a JSON Schema.") from None
