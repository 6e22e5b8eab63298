"""Runs `omlx` on a pseudo-terminal, and renders its output as a screen would."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys
import termios
import time

from support.server import OMLX

# Starts a new session, with stderr's terminal as its controlling terminal.
_ATTACH = """import fcntl, os, sys, termios
os.setsid()
fcntl.ioctl(2, termios.TIOCSCTTY)
os.execv(sys.argv[1], sys.argv[1:])"""


class Terminal:
    def __init__(self, master, process):
        self.master, self.process, self.unread = master, process, b""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def until(self, text):
        """Return the output up to and including `text`. The deadline only ends a test that has failed."""
        deadline = time.monotonic() + 90
        while text.encode() not in self.unread:
            assert time.monotonic() < deadline, f"No {text!r} in {self.unread!r}"
            if select.select([self.master], [], [], 0.1)[0]:
                self.unread += os.read(self.master, 65536)
        seen, _, self.unread = self.unread.partition(text.encode())
        return seen.decode() + text

    def prompt(self):
        """Wait until the chat's editor accepts keys, which it signals by enabling bracketed paste."""
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.until("\x1b[?2004h"))

    def say(self, keys):
        """Send a message, and return the output up to the next prompt."""
        self.type(keys + "\r")
        self.until("\x1b[?2004l")
        return self.prompt()


@contextlib.contextmanager
def on_terminal(*args, term="xterm-256color", **streams):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 100))
    env = {**os.environ, "TERM": term, "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
    streams = {"stdin": slave, "stdout": slave, "stderr": slave, **streams}
    with subprocess.Popen([sys.executable, "-IS", "-c", _ATTACH, OMLX, *map(str, args)], env=env, **streams) as process:
        try:
            yield Terminal(master, process)
        finally:
            process.kill()
            os.close(master)
            os.close(slave)


def screen(output, height):
    """Return the lines of the scrollback and screen. Any escape code but a style, an erase or cursor-up fails."""
    lines, row, column = [""], 0, 0
    for part in re.findall(r"\x1b\[[0-9;]*[mKA]|[^\x00-\x1f\x7f-\x9f]+|.", output, re.DOTALL):
        if part == "\n":
            row, column = row + 1, 0
            lines += [""] * (row == len(lines))
        elif part == "\r":
            column = 0
        elif part == "\x1b[A":
            row = max(row - 1, len(lines) - height, 0)
        elif part == "\x1b[K":
            lines[row] = lines[row][:column]
        elif not part.startswith("\x1b["):
            assert part >= " " and not "\x7f" <= part < "\xa0", f"{part!r} reached the terminal"
            lines[row] = lines[row][:column] + part + lines[row][column + len(part) :]
            column += len(part)
    return "\n".join(line.rstrip() for line in lines).rstrip("\n").split("\n")
