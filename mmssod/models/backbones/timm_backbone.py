"""Any model of the timm library as a detector's backbone.

timm is imported on first use, because that takes longer than a prediction.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmssod.compat.pretrained import read_source
from mmssod.errors import UserError
from mmssod.utils.validation import format_suggestion, validate_integer, validate_number

# timm's modules whose models take any input size with `dynamic_img_size`, or `strict_img_size`.
VIT_MODULES = ('vision_transformer', 'vision_transformer_hybrid', 'deit', 'eva')
SWIN_MODULES = ('swin_transformer', 'swin_transformer_v2')


def get_pretrained_config(model_name: str) -> Any:
    """Return timm's `PretrainedCfg` for `ARCHITECTURE` or `ARCHITECTURE.TAG`, without a download.

    Names with a source prefix such as `hf-hub:` are rejected, so that the config in a checkpoint
    cannot cause a download or read a file.
    """
    import timm

    architecture, _, tag = str(model_name).partition('.')
    if not timm.is_model(architecture):
        hint = format_suggestion(architecture, timm.list_models())
        hint = hint if hint.startswith('Did') else 'timm.list_pretrained() lists the names.'
        raise UserError(f'timm has no model {model_name!r}. {hint}')
    try:
        return timm.get_pretrained_cfg(model_name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        names = timm.list_pretrained(f'{architecture}.*')
        raise UserError(
            f'timm has no weights {tag!r} for {architecture}. '
            + format_suggestion(model_name, names)
        ) from error


def round_stride(reduction: int) -> int:
    """Return the power of two that is nearest to `reduction`."""
    return 2 ** round(math.log2(reduction))


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Returns feature maps of a timm model, at strides that are powers of two.

    A model with 14-pixel patches gets its input resized by 14/16. A model that supports only one
    input size gets its input resized to that, and its features resized back. The outputs of a model
    without batch normalization are normalized over their channels, as their scale is arbitrary.

    Args:
        model_name: a name from `timm.list_models()`, optionally with its pretrained tag.
        out_indices: the stages to return, or the blocks of a plain ViT. None is timm's default.
        frozen_layers: the number of layers that are not trained; see `get_layer_indices`.
        drop_path_rate: the stochastic depth rate of the last block.
        norm_eval: keep the running statistics of batch normalization fixed.
        with_cp: recompute activations in the backward pass, to save memory.
        init_cfg: `dict(type='Pretrained', checkpoint=SOURCE)`, read by `init_weights` only.

    Attributes:
        out_channels: the channels of each output.
        out_strides: the stride of each output.
    """

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int] | None = None,
        frozen_layers: int = 0,
        drop_path_rate: float = 0.0,
        norm_eval: bool = True,
        with_cp: bool = False,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        import timm

        super().__init__(init_cfg)
        if init_cfg and (not isinstance(init_cfg, Mapping) or init_cfg.get('type') != 'Pretrained'):
            raise UserError(
                "backbone.init_cfg must be None or dict(type='Pretrained', checkpoint=...), not "
                f'{init_cfg!r}.'
            )
        pretrained_cfg = get_pretrained_config(model_name)
        self.model_name, self.out_indices, self.norm_eval = model_name, out_indices, norm_eval
        self.drop_path_rate = validate_number('backbone.drop_path_rate', drop_path_rate, 0, 1)
        self._timm_module_name = timm.models.model_entrypoint(model_name).__module__.rpartition(
            '.'
        )[2]
        has_fixed_size = pretrained_cfg.fixed_input_size and (
            self._timm_module_name not in VIT_MODULES + SWIN_MODULES
        )
        self._fixed_size = pretrained_cfg.input_size[1:] if has_fixed_size else None
        try:
            self.model = self._create_model()
            self._reductions = self.model.feature_info.reduction()
        except (RuntimeError, TypeError, AssertionError, IndexError, AttributeError) as error:
            raise UserError(
                f'timm cannot return the feature maps of {model_name} with out_indices='
                f'{out_indices} and drop_path_rate={drop_path_rate} ({type(error).__name__}: '
                f'{error}): change those, or choose another model.'
            ) from error
        self.out_channels = self.model.feature_info.channels()
        self.out_strides = [round_stride(reduction) for reduction in self._reductions]
        self._has_batch_norm = any(isinstance(module, _BatchNorm) for module in self.modules())
        validate_integer('backbone.frozen_layers', frozen_layers, 0)
        for parameter, layer_index in self.get_layer_indices().items():
            parameter.requires_grad_(parameter.requires_grad and layer_index >= frozen_layers)
        if with_cp:
            self.model.set_grad_checkpointing(True)

    def _create_model(self, **options: Any) -> Any:
        import timm
        from timm.models._features import FeatureGetterNet

        options['drop_path_rate'] = self.drop_path_rate or None  # timm omits None values.
        if self._timm_module_name in VIT_MODULES:
            model = timm.create_model(
                self.model_name, num_classes=0, dynamic_img_size=True, **options
            )
            # Unlike `features_only`, this applies the pretrained final norm to each output.
            return FeatureGetterNet(model, self.out_indices or 1, norm=True)
        if self._timm_module_name in SWIN_MODULES:
            options['strict_img_size'] = False
        return timm.create_model(
            self.model_name, features_only=True, out_indices=self.out_indices, **options
        )

    def init_weights(self) -> None:
        if self.init_cfg:
            source = self.init_cfg['checkpoint']
            checkpoint = read_source(source)
            prefix = f'{self.init_cfg["prefix"].rstrip(".")}.' if 'prefix' in self.init_cfg else ''
            weights = {
                name.removeprefix(prefix): value
                for name, value in checkpoint.get('state_dict', checkpoint).items()
                if name.startswith(prefix)
            }
            if not weights:
                raise UserError(f'{source} has no tensor with init_cfg.prefix={prefix!r}.')
            try:
                # timm converts the names and shapes of a checkpoint only while it creates a model.
                pretrained = self._create_model(
                    pretrained=True, pretrained_cfg_overlay=dict(state_dict=weights)
                )
            except (RuntimeError, KeyError, ValueError) as error:
                raise UserError(
                    f'{source} does not fit {self.model_name}: set init_cfg.checkpoint to weights '
                    f'of that architecture. {" ".join(str(error).split())[:300]}'
                ) from error
            self.model.load_state_dict(pretrained.state_dict())
            print_log(f'Loaded {self.model_name} from {source}', 'current')
        self._is_init = True

    def get_layer_indices(self) -> dict[nn.Parameter, int]:
        """Return each parameter's layer: 0 for the stem or embeddings, then 1 per stage or block.

        A parameter outside the stages belongs to the layer of the parameter before it.
        """
        # `features_only` may flatten `stages.0` to `stages_0`.
        prefixes = [f'{info["module"]}.'.replace('.', '_') for info in self.model.feature_info.info]
        indices: dict[nn.Parameter, int] = {}
        layer_index, current_prefix = 0, None
        for name, parameter in self.model.named_parameters():
            flat_name = name.removeprefix('model.').replace('.', '_')
            prefix = next(filter(flat_name.startswith, prefixes), current_prefix)
            layer_index += bool(indices) and prefix != current_prefix
            indices[parameter], current_prefix = layer_index, prefix
        return indices

    def train(self, mode: bool = True) -> 'TimmBackbone':
        super().train(mode)
        for module in self.modules():
            if self.norm_eval and isinstance(module, _BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map (images, 3, H, W) to one (images, channels, H / stride, W / stride) per output."""
        size, reduction, stride = images.shape[2:], self._reductions[0], self.out_strides[0]
        if self._fixed_size:
            images = F.interpolate(images, self._fixed_size, mode='bilinear')
        elif reduction != stride:
            input_size = [side // stride * reduction for side in size]
            images = F.interpolate(images, input_size, mode='bilinear')
        outputs = []
        for features, stride in zip(self.model(images), self.out_strides):
            if getattr(self.model, 'output_fmt', 'NCHW') == 'NHWC':
                features = features.permute(0, 3, 1, 2)
            if not self._has_batch_norm:
                features = F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2])
                features = features.permute(0, 3, 1, 2)
            if self._fixed_size:
                grid_size = [(side + stride - 1) // stride for side in size]
                features = F.interpolate(features, grid_size, mode='bilinear')
            outputs.append(features)
        return tuple(outputs)
