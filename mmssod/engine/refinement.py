"""Refinement rounds: the refiners run once per unlabeled image and round, not once per step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.structures import InstanceData
from tqdm import tqdm

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.data.images import read_image
from mmssod.engine.checkpoint.io import Checkpoint, to_serializable
from mmssod.engine.checkpoint.loading import get_checkpoint_config
from mmssod.engine.checkpoint.split_record import RunSplit
from mmssod.engine.inference import ImageDetections, detect_files
from mmssod.engine.screening import hash_file_names
from mmssod.models import Refiner, TeacherStudent
from mmssod.models.refiners import Features
from mmssod.models.refiners.cache import DEFAULT_CACHE_DIRECTORY, FeatureCache
from mmssod.models.refiners.calibration import CalibrationImage, calibrate_refiner
from mmssod.models.refiners.table import RefinedBoxTable
from mmssod.utils.distributed import synchronize_errors
from mmssod.utils.validation import validate_integer, validate_number

if TYPE_CHECKING:
    from mmssod.engine.labeler import PseudoLabeler
    from mmssod.engine.runner.runner import SemiRunner

MAX_LABELED_SAMPLE_SIZE, MAX_UNLABELED_SAMPLE_SIZE = 256, 128  # images for calibration


def normalize_detections(detections: Detections, size: Sequence[int]) -> InstanceData:
    """Convert pixel boxes in an image of `size` (width, height) to the refiners' format."""
    return InstanceData(
        bboxes=torch.tensor(detections.boxes / np.tile(size, 2), dtype=torch.float32),
        labels=torch.tensor(detections.labels),
        scores=torch.tensor(detections.scores, dtype=torch.float32),
    )


@torch.no_grad()
def apply_refiners(
    refiners: Mapping[str, Refiner], cache: FeatureCache, image: np.ndarray, detections: Detections
) -> Detections:
    """Pass one image's detections through each refiner that has an enabled class, in order.

    Args:
        refiners: calibrated refiners.
        cache: the source of their features.
        image: (H, W, 3) uint8 BGR.
        detections: in the image's pixels, as is the result. The result has no sigmas.
    """
    size = image.shape[1::-1]
    instances = normalize_detections(detections, size)
    for refiner in refiners.values():
        if refiner.enabled_classes.any():
            instances = instances.to(refiner.enabled_classes.device)
            instances = refiner.refine(cache.get_features(refiner, image), instances)
    instances = instances.numpy()
    boxes = (instances.bboxes.clip(0, 1) * np.tile(size, 2)).astype(np.float32)
    return Detections(np.zeros(len(boxes), int), boxes, instances.scores, instances.labels)


def load_refiners(model: TeacherStudent, checkpoint: Checkpoint) -> Mapping[str, Refiner]:
    """Return a checkpoint's calibrated refiners, or if it has none, SAM for all classes."""
    is_calibrated = bool(checkpoint.content.get('refinement'))
    if is_calibrated:
        refiners = model.build_refiners(get_checkpoint_config(checkpoint).model.refiners)
        weights = checkpoint.weights.items()
        refiners.load_state_dict(
            {
                key.removeprefix('refiners.'): value
                for key, value in weights
                if key.startswith('refiners.')
            }
        )
    else:
        refiners = model.build_refiners(dict(sam=dict(type='SamRefiner')))
    for refiner in refiners.to(model.data_preprocessor.device).values():
        refiner.load_network()
    return refiners


def load_refined_box_table(
    state: Mapping[str, Any] | None, pool: ImageSet
) -> RefinedBoxTable | None:
    """Return the table in a `RefinementRounds.state_dict`, or None if it is for another pool."""
    if state is None or state['pool'] != hash_file_names(pool):
        return None
    return RefinedBoxTable.from_state_dicts(state['table'])


class RefinementRounds:
    """Computes a `RefinedBoxTable` at the end of burn-in, and again every `interval` steps.

    Args:
        runner: the run.
        interval: the optimizer steps in a round.
        cache_dir: the directory of the feature cache; by default in the user's cache directory.
        cache_size_gb: the size limit of the feature cache; 0 disables it.
    """

    def __init__(
        self,
        runner: 'SemiRunner',
        interval: int = 2000,
        cache_dir: str | None = None,
        cache_size_gb: float = 4,
    ) -> None:
        self.runner, self.refiners = runner, runner.model.refiners
        self.interval = validate_integer('refinement.interval', interval)
        self.cache_directory = Path(cache_dir or DEFAULT_CACHE_DIRECTORY)
        self.cache_bytes = 1e9 * validate_number('refinement.cache_size_gb', cache_size_gb, 0)
        self.labeler: PseudoLabeler | None = None
        self._end_step = 0  # of the current round
        self._state: dict[str, Any] | None = None
        self._table: RefinedBoxTable | None = None
        self._indices_by_path: dict[str, int] = {}  # of the table's images, by path

    @property
    def pool(self) -> ImageSet:
        return self.runner.train_loop.dataloader.dataset.data.unlabeled

    @property
    def _labeler_key(self) -> str | None:
        return self.labeler.get_cache_key() if self.labeler else None

    def load_networks(self, labeler: 'PseudoLabeler | None') -> None:
        """Load the refiners' networks, and report what the external labeler leaks or lacks."""
        for refiner in self.refiners.values():
            refiner.load_network()
        if labeler is None:
            return
        self.labeler, runner, path = labeler, self.runner, labeler.detector.checkpoint
        runner.split.add_leakage(
            RunSplit(runner.source_data, runner.cfg.data, Checkpoint.read(path))
        )
        flags = zip(runner.data.classes, labeler.enabled_classes)
        if missing_classes := ', '.join(name for name, is_enabled in flags if not is_enabled):
            runner.logger.warning(
                f'{path} lacks these classes, so the teacher labels them: {missing_classes}.'
            )

    def is_due(self) -> bool:
        """Whether a round must start before the next step."""
        start_step = max(self.runner.model.burn_in, self._end_step)
        return bool(self.refiners or self.labeler) and self.runner.iter >= start_step

    def state_dict(self) -> dict[str, Any] | None:
        """Return the current round, or None before the first."""
        return self._state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Continue a stored round, unless the unlabeled images or the labeler have changed."""
        table = load_refined_box_table(state, self.pool)
        if state and table and state.get('labeler') == self._labeler_key:
            self._state, self._table, self._end_step = dict(state), table, state['end_step']
            self._indices_by_path = {self.pool.paths[index]: index for index in table.rows}

    def attach_boxes(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `batch` with the refined boxes of its unlabeled images, as `refined`."""
        if self._table is None:
            return batch
        indices = [self._indices_by_path.get(path) for path in batch['unlabeled']]
        return {**batch, 'refined': self._table.get_batch(indices)}

    def _iter_detections(
        self, images: ImageSet, indices: Sequence[int], poll: Callable[[], None]
    ) -> Iterator[ImageDetections]:
        """Yield the teacher's detections. Training reports the unreadable images it samples."""
        model, cfg = self.runner.model, self.runner.cfg
        results = detect_files(
            model, images.paths, cfg.data.scale, ['teacher'], indices, on_unreadable=lambda *_: None
        )
        with closing(results):
            for result in results:
                poll()
                yield result

    def _sample_images(
        self, images: ImageSet, max_count: int, cache: FeatureCache, poll: Callable[[], None]
    ) -> list[CalibrationImage]:
        indices = np.random.default_rng(0).permutation(len(images))[:max_count].tolist()
        sample, device = [], self.runner.updater.device
        for index, size, role_detections in self._iter_detections(images, indices, poll):
            rows = np.arange(*images.offsets[index : index + 2])
            rows = rows[~images.crowd[rows]]
            ground_truth = Detections(
                rows, images.boxes[rows], np.ones(len(rows)), images.labels[rows]
            )
            detections = normalize_detections(role_detections['teacher'], size).to(device)
            if self.labeler:
                image = read_image(images.paths[index], self.runner.model.intensity_range)
                features = cache.get_features(self.labeler, image)
                detections = self.labeler.refine(features, detections)
            annotations = normalize_detections(ground_truth, images.sizes[index])
            annotations.is_difficult = torch.from_numpy(images.difficult[rows])
            sample.append(CalibrationImage(images.paths[index], detections, annotations.to(device)))
        return sample

    def _calibrate_refiners(self, cache: FeatureCache, poll: Callable[[], None]) -> None:
        runner = self.runner
        labeled = self._sample_images(runner.data.labeled, MAX_LABELED_SAMPLE_SIZE, cache, poll)
        unlabeled = self._sample_images(self.pool, MAX_UNLABELED_SAMPLE_SIZE, cache, poll)

        def get_features(refiner: Refiner, progress_bar: tqdm, path: str) -> Features:
            poll()
            progress_bar.update()
            return cache.get_features(refiner, read_image(path, runner.model.intensity_range))

        for name, refiner in self.refiners.items():
            if len(labeled) < 2 or not unlabeled:
                refiner.enabled_classes.fill_(False)
                runner.warn(f'model.refiners.{name} is disabled: it needs 2 labeled images.')
                continue
            runner.logger.info(f'Calibrating model.refiners.{name}.')
            with tqdm(
                desc=f'Calibrating {name}', unit=' images', leave=False, disable=None
            ) as progress_bar:
                result = calibrate_refiner(
                    refiner, labeled, unlabeled, partial(get_features, refiner, progress_bar)
                )
            values = {key: column.tolist() for key, column in result._asdict().items()}
            runner.run_directory.append_record('refiner', runner.iter + 1, name=name, **values)
            enabled = [
                class_name for class_name, flag in zip(runner.data.classes, result.enabled) if flag
            ]
            runner.logger.info(
                f'model.refiners.{name} is enabled for {len(enabled)} of '
                f'{len(runner.data.classes)} classes, those whose boxes it was found to improve: '
                f'{", ".join(enabled) or "none"}.'
            )

    def _list_sampled_images(self, end_step: int) -> list[int]:
        """Return the pool indices that any rank samples from this step to `end_step`."""
        sampler = copy(self.runner.train_loop.dataloader.sampler)
        sampler.start, sampler.max_iters = self.runner.iter, end_step
        sampled = all_gather_object({index for plan in sampler for index in plan.unlabeled})
        return sorted(set().union(*sampled))

    @torch.no_grad()
    def start_round(self, poll: Callable[[], None]) -> None:
        """Calibrate the refiners, and refine the images of the next round. All ranks must call it.

        Args:
            poll: called after each image; it raises to interrupt the round.
        """
        runner, model, pool = self.runner, self.runner.model, self.pool
        directory, dtype = self.cache_directory.expanduser(), runner.updater.dtype
        cache = FeatureCache(directory, self.cache_bytes, runner.world_size, dtype)
        with synchronize_errors():
            if self.refiners and is_main_process():
                self._calibrate_refiners(cache, poll)
        states = [to_serializable(refiner.state_dict()) for refiner in self.refiners.values()]
        broadcast_object_list(states)
        for refiner, state in zip(self.refiners.values(), states):
            refiner.load_state_dict(state)
        stages = {**({'': self.labeler} if self.labeler else {}), **self.refiners}
        enabled_classes = (
            torch.stack([stage.enabled_classes for stage in stages.values()]).any(0).cpu()
        )

        end_step = min(runner.iter + self.interval, runner.max_iters)
        indices = self._list_sampled_images(end_step) if enabled_classes.any() else []
        runner.logger.info(f'Refining the boxes of {len(indices):,} unlabeled images.')
        indices, rows = indices[runner.rank :: runner.world_size], {}
        results = self._iter_detections(pool, indices, poll)
        disable_progress = None if is_main_process() else True
        with synchronize_errors():
            for index, _, role_detections in tqdm(
                results, 'Refining', len(indices), disable=disable_progress
            ):
                image = read_image(pool.paths[index], model.intensity_range)
                boxes = apply_refiners(stages, cache, image, role_detections['teacher'])
                boxes = boxes[
                    enabled_classes.numpy()[boxes.labels] & (boxes.scores > model.min_score)
                ]
                columns = np.column_stack([boxes.boxes, boxes.scores, boxes.labels])
                rows[index] = torch.from_numpy(columns).float()
        parts = all_gather_object(RefinedBoxTable(rows, enabled_classes).state_dict())
        table = RefinedBoxTable.from_state_dicts(*parts).state_dict()
        state = dict(end_step=end_step, pool=hash_file_names(pool), table=table)
        self.load_state_dict({**state, 'labeler': self._labeler_key})
        runner.call_hook('after_refinement')
