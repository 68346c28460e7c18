"""Times the forward and backward pass of model variants on identical batches."""

from collections.abc import Callable, Mapping

import torch
from mmengine.config import Config

from benchmarks.profiling import Timer, get_synchronized_time
from benchmarks.speed.workload import Workload
from mmssod.data.load import load_data
from mmssod.datasets import BatchPlan, ViewDataset
from mmssod.datasets.views import Views
from mmssod.engine.checkpoint.loading import build_model
from mmssod.utils.memory import configure_malloc_pool

# Maps a batch index to the duration of its forward and backward pass, in seconds.
TimedStep = Callable[[int], float]


def make_timed_step(cfg: Config, workload: Workload) -> TimedStep:
    """Build the model of `cfg` with the workload's weights, and return its timed step."""
    data, device = load_data(cfg.data), 'cuda' if torch.cuda.is_available() else 'cpu'
    model = build_model(cfg.model, data.classes)
    model.student.backbone._is_init = True
    model.init_weights()
    for detector in (model.student, model.teacher):
        detector.load_state_dict(torch.load(workload.checkpoint_path)['state_dict'], strict=False)
    model.to(device).train()
    dataset = ViewDataset(data, Views(cfg.views, model.views), cfg.data.scale)
    widths, heights = data.labeled.sizes.T
    landscape_indices = (widths > heights).nonzero()[0].tolist()

    def time_step(batch_index: int) -> float:
        indices = [
            landscape_indices[(batch_index * workload.batch_size + offset) % len(landscape_indices)]
            for offset in range(workload.batch_size)
        ]
        labeled_count = workload.source_ratio[0]
        labeled, unlabeled = indices[:labeled_count], indices[labeled_count:]
        batch = dataset[BatchPlan(batch_index, True, (0, batch_index, 0), labeled, unlabeled)]
        torch.manual_seed(batch_index)
        configure_malloc_pool()
        with Timer(get_synchronized_time) as timer:
            with torch.autocast(device, torch.bfloat16, enabled=workload.amp):
                losses = model.loss(batch).losses
            sum(losses.values()).backward()
            model.zero_grad()
        return timer.total_seconds

    return time_step


def time_interleaved(variants: Mapping[str, TimedStep], step_count: int) -> dict[str, list[float]]:
    """Run every variant on each batch in round-robin order, and return the durations by name."""
    durations: dict[str, list[float]] = {name: [] for name in variants}
    for batch_index in range(step_count):
        # Untimed warm-up: the first pass on a new input shape includes kernel selection.
        list(variants.values())[-1](batch_index)
        for name, time_step in variants.items():
            durations[name].append(time_step(batch_index))
        print({name: round(values[-1], 3) for name, values in durations.items()}, flush=True)
    return durations
