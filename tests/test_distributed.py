"""Parsing of cluster environment variables. No test here opens a connection."""

import pytest

from covid_jax import UserError, distributed

TPU = {"TPU_ML_PLATFORM": "JAX"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, False),
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        (TPU, True),
        (TPU | {"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        (TPU | {"TPU_PROCESS_ADDRESSES": "local", "TPU_SKIP_MDS_QUERY": "1"}, False),
        (TPU | {"JAX_PLATFORMS": "cpu"}, False),
    ],
)
def test_multi_host_environments_are_detected(environment, expected):
    assert distributed.is_multi_host_environment(environment) == expected


@pytest.mark.parametrize(
    ("visible_devices", "tasks_per_node", "local_id", "extra_variables", "expected"),
    [
        ("0,1,2,3", "4(x2)", 2, {}, [2]),
        ("0,1,2,3", "1(x2)", 0, {}, [0, 1, 2, 3]),
        ("4,5,6,7", "4,2", 1, {}, [1, 3]),
        ("3", "4(x2)", 3, {}, [0]),
        ("2,3", "2(x2)", 1, {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("", "2(x2)", 1, {}, None),
    ],
)
def test_slurm_tasks_divide_the_gpus_of_a_node(visible_devices, tasks_per_node, local_id, extra_variables, expected):
    environment = {"CUDA_VISIBLE_DEVICES": visible_devices, "SLURM_STEP_TASKS_PER_NODE": tasks_per_node}
    environment |= {"SLURM_LOCALID": str(local_id), "SLURM_NODEID": "1"}
    assert distributed.get_local_gpu_ids(environment | extra_variables) == expected


@pytest.fixture
def mock_cluster(monkeypatch):
    """A SLURM step on two nodes. Only `debian` resolves to loopback, as a host's own name does in its /etc/hosts."""
    variables = {"SLURM_JOB_ID": "5", "SLURM_STEP_NODELIST": "node[1-2]", "SLURM_STEP_NUM_NODES": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("socket.getaddrinfo", lambda host, _: [[("127.0.1.1" if host == "debian" else "192.0.2.1", 0)]])
    return variables


@pytest.mark.parametrize(
    ("coordinator", "variables", "expected"),
    [
        ("127.0.0.1:7", {}, "127.0.0.1:7"),
        ("localhost:7", {}, "localhost:7"),
        ("node9:7", {}, "node9:7"),
        ("debian:7", {"SLURM_STEP_NUM_NODES": "1"}, "debian:7"),
        (None, {}, "node1:61445"),
        (None, {"SLURM_PROCID": "1"}, None),
        (None, {"JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:7"}, None),
    ],
)
def test_the_coordinator_listens_on_its_own_address(mock_cluster, coordinator, variables, expected):
    assert distributed.get_bind_address(coordinator, None, mock_cluster | variables) == expected


def test_a_name_that_resolves_to_loopback_is_rejected_for_several_nodes(mock_cluster):
    with pytest.raises(UserError, match=r"debian resolves to 127\.0\.1\.1"):
        distributed.get_bind_address("debian:7", 0, mock_cluster)
