"""Atomic optimizer step: applied on all ranks, or rolled back on all ranks."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import all_reduce, get_world_size
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from mmssod.engine.optimizers.step_result import StepResult
from mmssod.models import TeacherStudent
from mmssod.utils import device
from mmssod.utils.memory import configure_malloc_pool_if_enabled
from mmssod.utils.seeding import seed_cpu_generators

# For each (module name, buffer name): the buffer, and a copy of its value.
BufferSnapshot = dict[tuple[str, str], tuple[Tensor, Tensor]]


class Updater:
    """Run the forward pass, the backward pass and the optimizer step, skipping non-finite steps.

    With a fused optimizer on an accelerator, the device decides whether to skip, and `step` returns
    without waiting for it.

    Args:
        model: Model to train; wrapped in DDP if the world size exceeds 1.
        optimizer: Optimizer of the trainable parameters.
        dtype: Autocast dtype. float32 disables autocast; float16 enables loss scaling.
        accumulation: Batches per optimizer step.
        clip_grad: `max_norm` and `norm_type` for gradient clipping.
    """

    def __init__(
        self,
        model: TeacherStudent,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype = torch.float32,
        accumulation: int = 1,
        clip_grad: Mapping[str, Any] | None = None,
    ) -> None:
        self.optimizer, self.dtype, self.accumulation = optimizer, dtype, accumulation
        self.clip_grad = clip_grad or {}
        self.was_rolled_back = False  # True once a step has raised and its changes were reverted.
        self.device = model.data_preprocessor.device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.parameters = [p for group in optimizer.param_groups for p in group['params']]
        self.model: torch.nn.Module = model
        if get_world_size() > 1:
            frozen_layers = [
                name for name, m in model.train().student.named_modules() if not m.training
            ]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                model,
                [
                    f'{role}.{layer}.{name}'
                    for role in ('student', 'teacher')
                    for layer in frozen_layers
                    for name in model.student.get_submodule(layer)._buffers
                ],
            )
            # A term's parameters are unused during burn-in. All other buffers are broadcast from
            # rank 0.
            self.model = DistributedDataParallel(
                model, find_unused_parameters=True, gradient_as_bucket_view=True
            )
        # Modules whose buffers a forward pass can update, which excludes the teacher and frozen
        # norms.
        self._stateful_modules = {
            name: module
            for name, module in model.train().named_modules()
            if module.training and module._buffers
        }

    def _get_buffers(self) -> dict[tuple[str, str], Tensor]:
        return {
            (layer, name): buffer
            for layer, module in self._stateful_modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None
        }

    def _restore_buffers(self, snapshot: BufferSnapshot) -> None:
        """Restore the buffers, even those that the forward pass has reassigned."""
        for (layer, name), (buffer, value) in snapshot.items():
            self._stateful_modules[layer]._buffers[name] = buffer.copy_(value)

    @torch.no_grad()
    def _restore_buffers_if(self, condition: Tensor, snapshot: BufferSnapshot) -> None:
        """Run `_restore_buffers` if the scalar `condition` is true, without reading it."""
        for (layer, name), (buffer, value) in snapshot.items():
            buffers = self._stateful_modules[layer]._buffers
            current_buffer = buffers[name]
            if current_buffer is buffer:
                torch.where(condition, value, buffer, out=buffer)
            elif current_buffer is not None and (current_buffer.shape, current_buffer.dtype) == (
                value.shape,
                value.dtype,
            ):
                buffers[name] = torch.where(condition, value, current_buffer)
            elif condition:  # Only the host can choose between two shapes.
                buffers[name] = value

    def _backward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        # Per-batch seeding makes a resumed run reproduce an uninterrupted one.
        torch.manual_seed(seed_cpu_generators(batch['seed']))  # Also seeds the GPU generators.
        skip_grad_sync = (
            isinstance(self.model, DistributedDataParallel) and not batch['is_last_batch']
        )
        with self.model.no_sync() if skip_grad_sync else nullcontext():  # type: ignore[operator]
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                losses, stats = self.model(batch, mode='loss')
            total = torch.stack(list(losses.values())).sum()
            self.scaler.scale(total / self.accumulation).backward()
        named_losses = {f'loss/{name}': loss.detach() for name, loss in losses.items()}
        return {'loss': total.detach(), **named_losses, **stats}

    def _accumulate_gradients(
        self, batches: Iterator[Mapping[str, Any]], stop_request: Any
    ) -> tuple[StepResult, Tensor]:
        """Accumulate gradients and all-reduce the status flags; return the result and the norm."""
        values: dict[str, Tensor] = {}
        image_paths, skipped_count = [], 0
        for _ in range(self.accumulation):
            batch = next(batches)
            image_paths += batch['labeled'] + batch['unlabeled']
            skipped_count += len(batch['skipped'])
            for name, value in self._backward(batch).items():
                scaled = value / self.accumulation if self.accumulation > 1 else value
                values[name] = values[name] + scaled if name in values else scaled

        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm_type = self.clip_grad.get('norm_type', 2)
        norm = values['grad_norm'] = get_total_norm(gradients, norm_type, foreach=True)
        # A running variance or a prototype can overflow while the loss is still finite.
        float_buffers = {
            '.'.join(key): buffer.detach()
            for key, buffer in self._get_buffers().items()
            if buffer.is_floating_point() and buffer.numel()
        }
        maxima = torch._foreach_norm([norm, *float_buffers.values()], math.inf)
        is_non_finite = ~torch.stack([values['loss'], *maxima]).isfinite()
        host_flags = device.make_device_tensor(
            [stop_request.signal, skipped_count], norm, torch.float32
        )
        flags = torch.cat([is_non_finite[:2], is_non_finite[2:].any()[None], host_flags])
        all_reduce(flags, op='max')
        loss_scale = self.scaler.scale(flags.new_ones(()))
        is_deferred = not device.is_on_cpu(norm) and all(
            group.get('fused') for group in self.optimizer.param_groups
        )
        buffer_flags = list(float_buffers), is_non_finite[2:]
        return StepResult(values, flags, loss_scale, buffer_flags, image_paths, is_deferred), norm

    def step(self, batches: Iterator[Mapping[str, Any]], stop_request: Any) -> StepResult:
        """Train on the next `accumulation` batches, all-reducing `stop_request.signal`."""
        if self.device.type == 'cpu':
            configure_malloc_pool_if_enabled()
        snapshot = {key: (buffer, buffer.clone()) for key, buffer in self._get_buffers().items()}
        try:
            result, norm = self._accumulate_gradients(batches, stop_request)
        except Exception:
            self._restore_buffers(snapshot)
            self.was_rolled_back = True
            raise
        max_norm = self.clip_grad.get('max_norm', math.inf)
        if result.is_deferred:
            if max_norm < math.inf:
                clip_grads_with_norm_(self.parameters, max_norm, norm, foreach=True)
            # A fused kernel does nothing if this is 1, which is how `GradScaler` skips a step.
            self.optimizer.found_inf = result.skip_flag  # type: ignore[attr-defined]
            try:
                self.optimizer.step()
            finally:
                del self.optimizer.found_inf  # type: ignore[attr-defined]
            self._restore_buffers_if(result.skip_flag.bool(), snapshot)
        elif result.is_applied:
            if result.values['grad_norm'] > max_norm:
                clip_grads_with_norm_(self.parameters, max_norm, norm, foreach=True)
            self.optimizer.step()
        else:
            self._restore_buffers(snapshot)
        self.scaler.update()
        self.optimizer.zero_grad()
        return result
