"""A `Detector` that also loads the validation images of its config."""

from functools import cached_property

from mmssod.data.classes import remap_classes
from mmssod.data.image_set import ImageSet
from mmssod.data.load import load_data
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.split_record import get_recorded_split, inherit_split_version
from mmssod.engine.detector import Detector
from mmssod.errors import UserError


class AnalysisDetector(Detector):
    def __init__(
        self,
        run: str,
        config: str | None = None,
        model: str | None = None,
        data_root: str | None = None,
    ) -> None:
        super().__init__(run, config, model)
        if data_root is not None:
            self.config.data.root = data_root

    @cached_property
    def val(self) -> ImageSet:
        """The validation images, with labels in the order of the model's classes."""
        checkpoint = Checkpoint.read(self.checkpoint)
        inherit_split_version(self.config.data, checkpoint)
        recorded_split = get_recorded_split(checkpoint)
        images = remap_classes(
            load_data(self.config.data, ['val'], recorded_split).val, self.classes
        )
        if not len(images.labels):
            raise UserError(
                f'The validation images contain no box of the classes of {self.checkpoint}: pass '
                'its own data with --data-root.'
            )
        return images


def select_evenly_spaced(total: int, count: int | None) -> list[int]:
    """Select `count` of `total` indices, or all for None. Adjacent files often share a class."""
    if count is not None and count < 1:
        raise UserError(f'--count must be 1 or more, not {count}.')
    count = min(count or total, total)
    return [index * total // count for index in range(count)]
