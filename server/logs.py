"""The log: a line for each request and each event of note, with no text of any prompt."""

import logging
import os
import sys
from logging.handlers import RotatingFileHandler

from omlx.core import paths
from omlx.core.units import MB


def configure(level: str, to_file: bool, to_terminal: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)] if to_terminal else []
    if to_file:
        paths.make_private(paths.log_file().parent)
        handlers.append(RotatingFileHandler(paths.log_file(), maxBytes=5 * MB, backupCount=2, encoding="utf-8"))
    line = "%(asctime)s %(levelname)s %(message)s" if to_file else "%(message)s"
    # Libraries stay at warnings, since their debugging lines hold whole requests and replies.
    logging.basicConfig(level=logging.WARNING, format=line, datefmt="%Y-%m-%d %H:%M:%S", handlers=handlers, force=True)
    logging.getLogger("omlx").setLevel("DEBUG" if level == "trace" else level.upper())
    # Otherwise transformers says at each start that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
