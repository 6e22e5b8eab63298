"""Reads the hosts of a cluster, and builds the environment in which each rank's MLX finds the others."""

import contextlib
import ipaddress
import itertools
import json
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from omlx.core.config.settings import Settings
from omlx.core.errors import OmlxError
from omlx.core.text import read as read_text

_EXAMPLE = 'An entry looks like {"ssh": "studio.local", "ips": ["10.0.0.2"]}.'


class Host(BaseModel):
    """One rank's machine: its name for ssh, its IP addresses, and its RDMA device for each other rank."""

    ssh: str
    ips: list[str] = Field(default_factory=list)
    rdma: list[str | list[str] | None] = Field(default_factory=list)

    @property
    def is_local(self) -> bool:
        return self.ssh in ("127.0.0.1", "localhost")


class Hostfile(BaseModel):
    """A hostfile in the format that `mlx.distributed_config` writes. The first host is this machine."""

    hosts: list[Host]
    backend: Literal["", "ring", "jaccl", "jaccl-ring", "nccl"] = ""
    envs: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class RankConfig:
    """One rank's back end and environment. `files` maps a variable to the contents of the file that it must name."""

    backend: str = "any"
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    gpu: int | None = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Set the environment, which must happen before MLX is imported. The files are deleted after the block."""
        os.environ.update(self.variables)
        if self.gpu is not None:
            visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
            os.environ["CUDA_VISIBLE_DEVICES"] = visible[self.gpu] if self.gpu < len(visible) else str(self.gpu)
        with tempfile.TemporaryDirectory(prefix="omlx-") as folder:
            for name, text in self.files.items():
                Path(folder, name).write_text(text)
                os.environ[name] = str(Path(folder, name))
            yield


def launched_rank() -> int | None:
    """Return the rank that `mlx.launch` gave this process, if it started the process."""
    rank = os.environ.get("MLX_RANK", "")
    return int(rank) if rank.isdecimal() else None


def read(settings: Settings) -> Hostfile:
    """Return the validated hosts from --hostfile or --hosts."""
    if settings.hostfile and settings.hosts:
        raise OmlxError("Both --hostfile and --hosts are set. Keep one of them.")
    if settings.hostfile:
        hostfile = _parse(settings.hostfile)
    else:
        hostfile = Hostfile(hosts=[Host(ssh=name.strip()) for name in (settings.hosts or "").split(",")])
    if len(hostfile.hosts) < 2:
        raise OmlxError("A cluster needs two hosts or more. List this machine first, and then the others.")
    for host in hostfile.hosts:
        if not re.fullmatch(r"\w[\w.@:%-]*", host.ssh):
            raise OmlxError(f"{host.ssh!r} is not a host. Give a name or an address, like studio.local or 10.0.0.2.")
    for text in hostfile.envs:
        if not re.fullmatch(r"\w+=[^\0]*", text):
            raise OmlxError(f"{text!r} in the hostfile's envs is not of the form NAME=value.")
    return hostfile


def rank_configs(hostfile: Hostfile, default_backend: str, port: int) -> list[RankConfig]:
    """Return a configuration for each host. The ring back end takes one port for each address, from `port` up."""
    hosts, backend = hostfile.hosts, hostfile.backend or default_backend
    variables = dict(text.split("=", 1) for text in hostfile.envs)
    files = {}
    if backend == "ring":
        addresses, ports = list(map(_addresses, hosts)), itertools.count(port)
        _check_reachable([ip for ips in addresses for ip in ips])
        files["MLX_HOSTFILE"] = json.dumps([[f"{ip}:{next(ports)}" for ip in ips] for ips in addresses])
    elif backend == "nccl":
        variables |= {"NCCL_HOST_IP": _coordinator(hosts), "NCCL_PORT": str(port), "MLX_WORLD_SIZE": str(len(hosts))}
    else:
        if any(len(host.rdma) != len(hosts) for host in hosts):
            raise OmlxError(
                "JACCL needs an rdma list for each host, with an entry for every host. "
                "`mlx.distributed_config --backend jaccl` writes such a hostfile."
            )
        files["MLX_IBV_DEVICES"] = json.dumps([host.rdma for host in hosts])
        variables["MLX_JACCL_COORDINATOR"] = f"{_coordinator(hosts)}:{port}"
        variables |= {"MLX_JACCL_RING": "1"} if backend == "jaccl-ring" else {}
    return [
        RankConfig(
            backend.removesuffix("-ring"),
            variables | {"MLX_RANK": str(rank)},
            files,
            gpu=[other.ssh for other in hosts[:rank]].count(host.ssh) if backend == "nccl" else None,
        )
        for rank, host in enumerate(hosts)
    ]


def _parse(file: Path) -> Hostfile:
    try:
        data = json.loads(read_text(file))
        return Hostfile.model_validate({"hosts": data} if isinstance(data, list) else data)
    except OSError as error:
        raise OmlxError(f"Cannot read the hostfile {file}: {error.strerror}. Check its path.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise OmlxError(f"The hostfile {file} is wrong at {place}: {first['msg']}. {_EXAMPLE}") from None
    except ValueError as error:
        raise OmlxError(f"The hostfile {file} is not JSON: {error}. {_EXAMPLE}") from None


def _coordinator(hosts: list[Host]) -> str:
    """Return the address of rank 0, where the ranks of NCCL and JACCL meet."""
    first = _addresses(hosts[0])[0]
    if not all(host.is_local for host in hosts):
        _check_reachable([first])
    return first


def _check_reachable(ips: list[str]) -> None:
    """Refuse a loopback address, unless there are several addresses and all are loopback."""
    loopbacks = [ip for ip in ips if ipaddress.ip_address(ip).is_loopback]
    if loopbacks and len(loopbacks) < max(len(ips), 2):
        raise OmlxError(f"Other machines cannot reach {loopbacks[0]}. List this one by its address on their network.")


def _addresses(host: Host) -> list[str]:
    try:
        given = [str(ipaddress.ip_address(ip)) for ip in host.ips]
        return given or [socket.gethostbyname(host.ssh.rpartition("@")[2])]
    except (OSError, ValueError) as error:
        raise OmlxError(
            f"Host {host.ssh!r} has no usable address ({error}). Give it in a hostfile. {_EXAMPLE}"
        ) from None
