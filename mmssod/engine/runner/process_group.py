"""Joining the process group that torchrun or Slurm started."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mmssod.compat.processes import preserve_start_method
from mmssod.errors import UserError


def _set_environment_from_slurm(port: int) -> None:
    env = os.environ
    if 'SLURM_PROCID' not in env:
        raise UserError('--launcher slurm needs srun: use tools/slurm_train.sh.')
    env.update(
        RANK=env['SLURM_PROCID'], WORLD_SIZE=env['SLURM_NTASKS'], LOCAL_RANK=env['SLURM_LOCALID']
    )
    if 'MASTER_ADDR' not in env:
        hosts = subprocess.check_output(['scontrol', 'show', 'hostname', env['SLURM_NODELIST']])
        env['MASTER_ADDR'] = hosts.split()[0].decode()
    env.setdefault('MASTER_PORT', str(port))


@contextmanager
def init_process_group(launcher: str, dist_cfg: Mapping[str, Any]) -> Iterator[None]:
    """Set up the processes of a run: join the process group, and keep the start method."""
    with preserve_start_method(), _join_process_group(launcher, dist_cfg):
        yield


@contextmanager
def _join_process_group(launcher: str, dist_cfg: Mapping[str, Any]) -> Iterator[None]:
    """Use NCCL on GPUs and gloo on CPUs. torchrun is detected from its environment variables."""
    if launcher == 'slurm':
        _set_environment_from_slurm(dist_cfg.get('port') or 29500)
    if dist.is_initialized() or not os.environ.keys() >= {'RANK', 'WORLD_SIZE', 'MASTER_ADDR'}:
        if launcher == 'pytorch' and not dist.is_initialized():
            raise UserError('--launcher pytorch needs torchrun: use tools/dist_train.sh.')
        yield
        return
    backend = 'gloo'
    if torch.cuda.is_available():
        local_rank, gpu_count = int(os.environ.get('LOCAL_RANK', 0)), torch.cuda.device_count()
        # Slurm may expose one GPU per task.
        if local_rank >= gpu_count and launcher != 'slurm':
            raise UserError(
                f'LOCAL_RANK={local_rank}, but this machine has {gpu_count} GPUs: start at most '
                'that many processes.'
            )
        torch.cuda.set_device(local_rank % gpu_count)
        backend = dist_cfg.get('backend') or 'nccl'
    dist.init_process_group(backend, timeout=timedelta(seconds=dist_cfg.get('timeout') or 1800))
    yield
    # Not after an error: a graceful shutdown would wait for blocked ranks.
    dist.destroy_process_group()
