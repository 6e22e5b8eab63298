"""`python -m omlx.cli`, for starting this very install whatever is on PATH."""

from omlx.cli.main import main

main(prog_name="omlx")
