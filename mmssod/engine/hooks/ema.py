"""The teacher as an exponential moving average of the student."""

from typing import TYPE_CHECKING, Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from torch import Tensor, nn

from mmssod.engine.checkpoint.io import is_extra_state
from mmssod.utils import device
from mmssod.utils.validation import validate_number

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner


def _get_state_tensors(module: nn.Module) -> list[Tensor]:
    state = module.state_dict(keep_vars=True)
    return [value for name, value in state.items() if not is_extra_state(name)]


@HOOKS.register_module()
class EMATeacherHook(Hook):
    """Set teacher = keep * teacher + (1 - keep) * student after each step, including buffers.

    During burn-in the teacher is a copy of the student, until `early` starts the average.

    Args:
        keep: EMA decay. 1 freezes the teacher at its weights from burn-in or `load_from`.
        warm_up: Whether to cap the decay at 1 - 1 / (n + 1) after n updates, so that the EMA starts
            as an arithmetic mean.
        early: Final fraction of burn-in during which the EMA is already updated, so that the first
            pseudo boxes come from averaged weights rather than from one step's student.
    """

    priority = 'HIGH'  # before any hook saves or evaluates the teacher

    def __init__(self, keep: float = 0.999, warm_up: bool = True, early: float = 0) -> None:
        self.keep = validate_number('default_hooks.ema.keep', keep, 0, 1)
        self.warm_up = warm_up
        self.early = validate_number('default_hooks.ema.early', early, 0, 1)

    def before_train(self, runner: 'SemiRunner') -> None:
        self._float_tensors: tuple[list[Tensor], list[Tensor]] = [], []
        self._integer_tensors: tuple[list[Tensor], list[Tensor]] = [], []
        # Deduplicate by identity: a layer shared by several heads appears once per head.
        pairs = {
            id(target): (target, source)
            for student, teacher in runner.model.teacher_pairs()
            for source, target in zip(_get_state_tensors(student), _get_state_tensors(teacher))
        }
        for target, source in pairs.values():
            targets, sources = (
                self._float_tensors if source.is_floating_point() else self._integer_tensors
            )
            targets.append(target.detach())
            sources.append(source.detach())

    def get_decay(self, update_count: int) -> float:
        """Return the EMA decay for a teacher that averages `update_count` student states."""
        return (
            min(self.keep, 1 - 1 / (update_count + 1))
            if self.warm_up and self.keep < 1
            else self.keep
        )

    @torch.no_grad()
    def after_train_iter(self, runner: 'SemiRunner', *args: Any, **kwargs: Any) -> None:
        result, age = runner.train_loop.last_result, runner.model.teacher_age
        is_on_cpu = device.is_on_cpu(age)
        if is_on_cpu and not result.is_applied:
            return
        if runner.iter < runner.model.burn_in * (1 - self.early):
            torch._foreach_copy_(*self._float_tensors)
            age.fill_(1)
        elif self.keep == 1:
            return
        elif is_on_cpu:
            torch._foreach_lerp_(*self._float_tensors, 1 - self.get_decay(int(age)))
            age += 1
        else:
            self._average_on_device(age, is_applied=1 - result.skip_flag)
        if self._integer_tensors[0]:
            torch._foreach_copy_(*self._integer_tensors)

    def _average_on_device(self, age: Tensor, is_applied: Tensor) -> None:
        """Update the average and `age` if the scalar `is_applied` is 1, without reading either."""
        weight = (1 / (age + 1)).clamp(min=1 - self.keep) if self.warm_up else 1 - self.keep
        targets, sources = self._float_tensors
        # `_foreach_lerp_` has no batched kernel for a weight on the device.
        differences = torch._foreach_sub(sources, targets)
        torch._foreach_mul_(differences, weight * is_applied)
        torch._foreach_add_(targets, differences)
        age += is_applied.long()
