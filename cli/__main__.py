from omlx.cli.main import main

main(prog_name="omlx")
