"""`python -m omlx.cli`, which runs this installation even when another `omlx` is on PATH."""

from omlx.cli.main import main

main(prog_name="omlx")
