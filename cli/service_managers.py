"""The two service managers: launchd on a Mac, and systemd's user manager on Linux."""

import os
import platform
import plistlib
import re
import subprocess
import time
from pathlib import Path

from omlx.core import fs, paths
from omlx.core.errors import OmlxError

# Running requests get 30 seconds, and then the cache is saved.
_STOP_SECONDS = 60
_RESTART_SECONDS = 10
_GUARDED = ("Desktop", "Documents", "Downloads", "Library/Mobile Documents", "Library/CloudStorage")


def of_this_machine() -> "Launchd | Systemd":
    return Launchd() if platform.system() == "Darwin" else Systemd()


class Launchd:
    label = "omlx-cli.serve"
    advice = "It runs while you are logged in."
    how_to_read = "omlx logs"

    def __init__(self) -> None:
        self.file = Path.home() / "Library" / "LaunchAgents" / f"{self.label}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self.label}"
        self.how_to_start = f"launchctl kickstart {self._target}"

    def install(self, command: list[str], environment: dict[str, str]) -> None:
        self._call("print", self._domain)
        fs.make_private(paths.log_file().parent)
        job = {
            "Label": self.label,
            "ProgramArguments": command,
            "EnvironmentVariables": environment,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": _RESTART_SECONDS,
            "ExitTimeOut": _STOP_SECONDS,
            # Any other kind of job has its processor time and its disk throttled.
            "ProcessType": "Interactive",
            "StandardErrorPath": str(paths.log_file()),
        }
        _write(self.file, plistlib.dumps(job))
        self._unload()
        self._call("enable", self._target)
        self._call("bootstrap", self._domain, str(self.file))

    def uninstall(self) -> None:
        self._unload()
        self.file.unlink()

    def pid(self) -> int | None:
        match = re.search(r"^\s*pid = (\d+)$", self._describe(), re.MULTILINE)
        return int(match[1]) if match else None

    def is_guarded(self, folder: Path) -> bool:
        """Whether macOS asks before a program reads there. A service cannot be asked, and is refused."""
        guarded = [Path("/Volumes"), *(Path.home() / name for name in _GUARDED)]
        return any(folder.resolve().is_relative_to(each.resolve()) for each in guarded)

    def _unload(self) -> None:
        """`bootout` may return while the job still stops, and `bootstrap` fails until it has."""
        self._call("bootout", self._target, check=False)
        deadline = time.monotonic() + _STOP_SECONDS + 5
        while self._describe():
            if time.monotonic() > deadline:
                raise OmlxError(f"launchd has not stopped the service. Try `launchctl bootout {self._target}`.")
            time.sleep(0.2)

    def _describe(self) -> str:
        return self._call("print", self._target, check=False)

    def _call(self, *arguments: str, check: bool = True) -> str:
        return _run(["launchctl", *arguments], check, "launchd runs a user's services only after a login at the screen")


class Systemd:
    unit = "omlx.service"
    advice = "To keep it running while you are logged out, run `loginctl enable-linger`."
    how_to_start = "systemctl --user start omlx"
    how_to_read = "omlx logs, and for a failed start: journalctl --user -u omlx"

    def __init__(self) -> None:
        self.file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user", self.unit)

    def install(self, command: list[str], environment: dict[str, str]) -> None:
        self._call("daemon-reload")
        lines = [
            "[Unit]",
            "Description=omlx, a server for local language models",
            "\n[Service]",
            # The colon keeps a $ in an argument from naming a variable.
            "ExecStart=" + " ".join(map(_quoted, [f":{command[0]}", *command[1:]])),
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
            "Restart=on-failure",
            f"RestartSec={_RESTART_SECONDS}",
            f"TimeoutStopSec={_STOP_SECONDS}",
            "\n[Install]",
            "WantedBy=default.target\n",
        ]
        _write(self.file, "\n".join(lines).encode())
        self._call("daemon-reload")
        self._call("enable", self.unit)
        self._call("restart", self.unit)

    def uninstall(self) -> None:
        self._call("disable", "--now", self.unit)
        self.file.unlink()
        self._call("daemon-reload")

    def pid(self) -> int | None:
        return int(self._call("show", "--property=MainPID", "--value", self.unit).strip() or 0) or None

    def is_guarded(self, folder: Path) -> bool:
        return False

    def _call(self, *arguments: str) -> str:
        return _run(["systemctl", "--user", *arguments], True, "A service needs systemd and a login session")


def _quoted(text: str) -> str:
    """One word of a unit file, by systemd.syntax(7). A % would begin a specifier."""
    return '"' + re.sub(r'[\x00-\x1f\x7f"\\]', lambda match: f"\\x{ord(match[0]):02x}", text).replace("%", "%%") + '"'


def _write(file: Path, content: bytes) -> None:
    """For its owner alone, since it may hold the key."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        fs.write_atomically(file, content)
    except OSError as error:
        raise OmlxError(f"Cannot write {file}: {error.strerror}. Check that its folder is yours.") from None


def _run(command: list[str], check: bool, requirement: str) -> str:
    """The output of a command that succeeds."""
    advice = f"{requirement}; without that, run `omlx serve` under tmux or your own supervisor."
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise OmlxError(f"Cannot run {command[0]}: {error.strerror}. {advice}") from None
    if check and done.returncode:
        raise OmlxError(f"`{' '.join(command)}` failed: {done.stderr.strip().rstrip('.')}. {advice}")
    return "" if done.returncode else done.stdout
