import json

import pytest

from omlx.core.config.settings import Settings
from omlx.core.distributed import hostfile
from omlx.core.errors import OmlxError
from support.server import omlx

A, B = {"ssh": "a", "ips": ["10.0.0.1", "10.0.1.1"]}, {"ssh": "b", "ips": ["10.0.0.2", "10.0.1.2"]}


def rank_configs(tmp_path, content, default="ring"):
    (tmp_path / "hosts.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return hostfile.rank_configs(hostfile.read(Settings(hostfile=tmp_path / "hosts.json")), default, 5000)


def test_each_back_end_gets_its_variables(tmp_path):
    ring = rank_configs(tmp_path, {"hosts": [A, B], "envs": ["MLX_METAL_FAST_SYNCH=1"]})[1]
    assert ring.variables == {"MLX_METAL_FAST_SYNCH": "1", "MLX_RANK": "1"}
    assert json.loads(ring.files["MLX_HOSTFILE"]) == [
        ["10.0.0.1:5000", "10.0.1.1:5001"],
        ["10.0.0.2:5002", "10.0.1.2:5003"],
    ]

    nccl = rank_configs(tmp_path, [A, A, B], default="nccl")
    assert [config.gpu for config in nccl] == [0, 1, 0]
    assert nccl[2].variables == {
        "NCCL_HOST_IP": "10.0.0.1",
        "NCCL_PORT": "5000",
        "MLX_WORLD_SIZE": "3",
        "MLX_RANK": "2",
    }

    linked = [A | {"rdma": [None, "rdma_en2"]}, B | {"rdma": ["rdma_en3", None]}]
    jaccl = rank_configs(tmp_path, {"backend": "jaccl-ring", "hosts": linked})[0]
    assert (jaccl.backend, json.loads(jaccl.files["MLX_IBV_DEVICES"])) == ("jaccl", [host["rdma"] for host in linked])
    assert jaccl.variables == {"MLX_JACCL_COORDINATOR": "10.0.0.1:5000", "MLX_JACCL_RING": "1", "MLX_RANK": "0"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b", "is not JSON"),
        ("3", "wrong at the top level"),
        ([A], "two hosts or more"),
        ([A, {"ips": []}], "wrong at hosts.1.ssh"),
        ([A, {"ssh": "-oProxyCommand=x"}], "is not a host"),
        ([A, {"ssh": "b", "ips": ["b"]}], "no usable address"),
        ([{"ssh": "127.0.0.1"}, B], "cannot reach 127.0.0.1"),
        ({"hosts": [{"ssh": "127.0.0.1"}, B], "backend": "nccl"}, "cannot reach 127.0.0.1"),
        ({"hosts": [A, B], "backend": "mpi"}, "wrong at backend"),
        ({"hosts": [A, B], "backend": "jaccl"}, "needs an rdma list"),
        ({"hosts": [A, B], "envs": ["X"]}, "NAME=value"),
    ],
)
def test_a_bad_hostfile_is_explained(tmp_path, content, message):
    with pytest.raises(OmlxError, match=message):
        rank_configs(tmp_path, content)


def test_a_cluster_needs_a_model():
    assert "Name the model" in omlx("serve", "--hosts", "a,b").stderr
