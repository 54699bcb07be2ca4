"""Data parallelism over devices and processes: the training state is replicated and the batch is sharded."""

import ipaddress
import itertools
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from covid_jax.backend import PyTree
from covid_jax.errors import SignalInterrupt, UserError

log = logging.getLogger(__name__)
Item = TypeVar("Item")
BARRIER_TIMEOUT_MS = 24 * 3600 * 1000  # preparing a large dataset takes hours
ERROR_KEY = "covid_jax/error"  # in the coordinator's key-value store
ERROR_POLL_SECONDS = 1.0
_barrier_ids = itertools.count()


def initialize_cluster(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Starts `jax.distributed` from the arguments, a SLURM step or a TPU pod. Does nothing for a single process."""
    is_set = [value is not None for value in (coordinator, processes, process_id)]
    if any(is_set) and not all(is_set):
        raise UserError("Give --coordinator, --processes and --process_id together.")
    if not (coordinator or is_multi_host_environment(os.environ)) or jax.distributed.is_initialized():
        return
    # The preemption service would consume a SIGTERM that arrives before the training loop installs its handler.
    jax.config.update("jax_enable_preemption_service", False)
    # Only process 0 writes the cache. After a cache hit it skips the autotuning that the other processes wait for.
    jax.config.update("jax_enable_compilation_cache", False)
    gpu_ids, bind_address = get_local_gpu_ids(os.environ), get_bind_address(coordinator, process_id, os.environ)
    jax.distributed.initialize(coordinator, processes, process_id, gpu_ids, coordinator_bind_address=bind_address)


def is_multi_host_environment(environment: Mapping[str, str]) -> bool:
    """Returns True if the variables describe a SLURM step with several tasks, or a TPU VM that may have peers."""
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return True
    # Importing JAX on a TPU VM sets TPU_ML_PLATFORM.
    if "TPU_ML_PLATFORM" not in environment or environment.get("JAX_PLATFORMS") == "cpu":
        return False
    if workers := environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers or int(environment.get("MEGASCALE_NUM_SLICES", 1)) > 1
    return "TPU_SKIP_MDS_QUERY" not in environment  # Cloud TPU VMs get their peers from the metadata server


def get_local_gpu_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Divides a node's visible GPUs among its SLURM tasks. By default JAX would use only GPU `SLURM_LOCALID`."""
    if not environment.get("CUDA_VISIBLE_DEVICES") or "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    gpu_ids = list(range(len(environment["CUDA_VISIBLE_DEVICES"].split(","))))
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks_per_node = [int(count) for count, node_count in groups for _ in range(int(node_count or 1))]
    task_count = tasks_per_node[int(environment["SLURM_NODEID"])]
    is_bound = "SLURM_GPUS_PER_TASK" in environment or len(gpu_ids) < task_count  # only its own GPUs are visible
    return gpu_ids if is_bound else gpu_ids[int(environment["SLURM_LOCALID"]) :: task_count]


def get_bind_address(coordinator: str | None, process_id: int | None, environment: Mapping[str, str]) -> str | None:
    """Returns the address at which process 0 listens: the one that the others connect to, and not every interface.

    Returns None, which leaves it to JAX, on other processes, in a TPU pod, and with JAX_COORDINATOR_BIND_ADDRESS.
    """
    from jax._src.clusters import SlurmCluster

    coordinator = coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
    if not coordinator and "SLURM_STEP_NODELIST" in environment:
        coordinator = SlurmCluster.get_coordinator_address(None, environment.get("JAX_COORDINATOR_PORT"))
    process_id = int(environment.get("SLURM_PROCID", 0)) if process_id is None else process_id
    if not coordinator or process_id or "JAX_COORDINATOR_BIND_ADDRESS" in environment:
        return None
    host, _, port = coordinator.rpartition(":")
    is_literal = re.fullmatch(r"localhost|[\d.]+|\[.*\]", host)
    if not is_literal and environment.get("SLURM_STEP_NUM_NODES") != "1":
        addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
        if all(ipaddress.ip_address(address).is_loopback for address in addresses):
            raise UserError(
                f"The coordinator's name {host} resolves to {addresses[0]} on its own host, where no other host can "
                f"connect. Set JAX_COORDINATOR_ADDRESS, or --coordinator, to its IP address and a port, such as {port}."
            )
    return coordinator


@contextmanager
def exit_all_on_error() -> Iterator[None]:
    """Terminates every process, with the message and exit code 1, if the block raises on any of them.

    The others may be blocked in a barrier or a collective, which no exception can interrupt, so a thread exits.
    """
    if jax.process_count() == 1:
        yield
        return
    from jax._src.distributed import global_state

    client, is_finished = global_state.client, threading.Event()
    assert client is not None

    def poll_for_error() -> None:
        while not is_finished.wait(ERROR_POLL_SECONDS):
            with suppress(jax.errors.JaxRuntimeError):  # the key is not set
                print(client.key_value_try_get(ERROR_KEY), file=sys.stderr, flush=True)
                if is_primary_process():  # the store must outlive the other processes' next poll
                    time.sleep(2 * ERROR_POLL_SECONDS)
                os._exit(1)  # a regular exit waits at JAX's shutdown barrier

    (watchdog := threading.Thread(target=poll_for_error, daemon=True)).start()
    try:
        yield
    except SignalInterrupt:  # all processes raise it together
        raise
    except BaseException as error:
        if not isinstance(error, UserError | OSError | KeyboardInterrupt):
            log.exception("Unexpected error.")
        message = f"Error on process {jax.process_index()}: {str(error) or type(error).__name__}"
        client.key_value_set(ERROR_KEY, message, allow_overwrite=True)
        watchdog.join()
    finally:
        is_finished.set()
        watchdog.join()


def is_primary_process() -> bool:
    return jax.process_index() == 0


def sync_processes(name: str) -> None:
    """Blocks until every process has reached the barrier `name`."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost

        multihost.get_barrier_sync_fn()(key=f"{name} {next(_barrier_ids)}", timeout_ms=BARRIER_TIMEOUT_MS)


@contextmanager
def primary_process_first(name: str) -> Iterator[None]:
    """Runs the block on process 0, then on the others, which hit its cache."""
    if not is_primary_process():
        sync_processes(name)
    yield
    if is_primary_process():
        sync_processes(name)


def all_gather(values: np.ndarray) -> np.ndarray:
    """Stacks every process's `values` along a new first axis. They are sent as bytes, as JAX would round float64."""
    if jax.process_count() == 1:
        return values[None]
    as_bytes = multihost_utils.process_allgather(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    return np.array(as_bytes).view(values.dtype).reshape(-1, *values.shape)


def shard_by_process(items: list[Item]) -> list[Item]:
    return items[jax.process_index() :: jax.process_count()]


def get_shardings() -> tuple[NamedSharding, NamedSharding]:
    """Returns the replicated sharding and the batch sharding, on a one-dimensional mesh of all devices."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    mesh = Mesh(np.array(devices), ("batch",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))


def get_local_batch_indices(batch_size: int) -> range:
    """Returns the indices that this process loads, out of a global batch of `batch_size`."""
    if batch_size % jax.device_count():
        raise UserError(
            f"The batch size {batch_size} is not divisible by the device count {jax.device_count()}. "
            "Set train.batch_size to a multiple of it, or use fewer devices."
        )
    local_size = batch_size // jax.process_count()
    return range(jax.process_index() * local_size, (jax.process_index() + 1) * local_size)


def replicate_on_local_devices(tree: PyTree) -> PyTree:
    """Copies `tree` to each device of this process, for computations that involve no other process."""
    sharding = NamedSharding(Mesh(jax.local_devices(), ("local",)), PartitionSpec())

    def replicate_leaf(leaf: jax.Array | np.ndarray) -> jax.Array:
        if not isinstance(leaf, jax.Array):
            return jax.device_put(leaf, sharding)
        return leaf if leaf.sharding == sharding else jax.device_put(leaf.addressable_data(0), sharding)

    return jax.tree.map(replicate_leaf, tree)
