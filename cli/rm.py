"""`omlx rm`: delete models."""

import click

from omlx.cli.options import json_option, with_settings
from omlx.cli.output import confirm, note, print_json
from omlx.core.models.remove import disk_bytes, removable, remove
from omlx.core.settings import Settings
from omlx.core.units import format_size


@click.command(short_help="Delete models from disk.")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@with_settings("model_dir")
@json_option
def rm(names: tuple[str, ...], yes: bool, settings: Settings, as_json: bool) -> None:
    """\b
    omlx rm HuggingFaceTB/SmolLM2-135M-Instruct

    Delete models by their exact names, as `omlx ls` shows them.
    Those in the folders of LM Studio and the oMLX app are never deleted.
    """
    folders = {name: removable(name, settings.model_dir) for name in names}
    sizes = {name: disk_bytes(folder) for name, folder in folders.items()}
    if not yes:
        confirm("".join(f"{folder} ({format_size(sizes[name])})\n" for name, folder in folders.items()) + "Delete?")
    for name, folder in folders.items():
        remove(folder)
        note(f"Deleted {name} ({format_size(sizes[name])}).")
    if as_json:
        print_json([{"name": name, "path": folder, "bytes": sizes[name]} for name, folder in folders.items()])
