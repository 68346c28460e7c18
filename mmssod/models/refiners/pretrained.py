"""Refiners whose encoder is a frozen Hugging Face Transformers model."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

from mmssod.compat.pretrained import HUB_PREFIX, WEIGHTS_FILE
from mmssod.errors import UserError
from mmssod.models.refiners.base import Refiner

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CONFIG_FILE = 'config.json'


@contextmanager
def _silence_logging(logging: Any) -> Iterator[None]:
    """Hide Transformers' load report and progress bar, and then restore the caller's settings."""
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


class PretrainedRefiner(Refiner):
    """Loads its network on first use, and keeps it out of `state_dict`, DDP and the optimizer.

    Args:
        checkpoint: 'hf://OWNER/NAME', or a directory with config.json and model.safetensors.
        input_size: the side of the network's input, in pixels.
    """

    def __init__(self, checkpoint: str, input_size: int) -> None:
        super().__init__()
        self.checkpoint, self.input_size = checkpoint, input_size

    def build_network(self, transformers: Any, directory: Path) -> nn.Module:
        """Load the model in `directory` with the `transformers` module."""
        raise NotImplementedError

    def _make_error(self, cause: str) -> UserError:
        return UserError(
            f'{type(self).__name__} cannot load checkpoint={self.checkpoint!r}: {cause}. To train '
            'without refiners, pass --cfg-options model.refiners=None; to predict, omit --refine '
            'and --masks.'
        )

    @cached_property
    def directory(self) -> Path:
        """The local directory of the checkpoint, which is downloaded if necessary."""
        files = [CONFIG_FILE, WEIGHTS_FILE]
        directory = Path(self.checkpoint).expanduser()
        if self.checkpoint.startswith(HUB_PREFIX):
            repository = self.checkpoint.removeprefix(HUB_PREFIX)
            try:
                for name in files:
                    directory = Path(hf_hub_download(repository, name)).parent
            except Exception as error:  # The hub client raises its HTTP library's types too.
                raise self._make_error(
                    f'the download failed ({type(error).__name__}); check the name and the '
                    'network, or set checkpoint to a local copy'
                ) from error
        for name in files:
            if not (directory / name).is_file():
                raise self._make_error(f'{directory / name} does not exist')
        return directory

    @cached_property
    def network(self) -> Any:
        """The model in eval mode. `cached_property` bypasses `nn.Module`'s registration."""
        try:
            import transformers
        except ImportError as error:
            raise self._make_error(
                'it needs the sam extra, or `pip install transformers`'
            ) from error
        with _silence_logging(transformers.logging):
            return self.build_network(transformers, self.directory).eval().requires_grad_(False)

    def load_network(self) -> None:
        self.network.to(self.enabled_classes.device)

    def load_weights(self, model_class: Any, directory: Path, **options: Any) -> nn.Module:
        """Call `from_pretrained`, and reject a checkpoint that leaves any parameter random."""
        try:
            network, info = model_class.from_pretrained(
                directory,
                dtype=torch.float32,
                attn_implementation='sdpa',
                use_kernels=False,  # Hub kernels are downloaded code.
                output_loading_info=True,
                **options,
            )
        except Exception as error:  # Truncated files and other architectures raise many types.
            raise self._make_error(f'{type(error).__name__}: {error}'.splitlines()[0]) from error
        if missing := sorted(info['missing_keys']):
            raise self._make_error(f'it lacks {missing[0]} of {model_class.__name__}')
        return network

    def get_cache_key(self) -> str:
        with open(self.directory / WEIGHTS_FILE, 'rb') as file:
            digest = hashlib.file_digest(file, 'sha256').hexdigest()
        return f'{type(self).__name__}/{self.input_size}/{digest}'

    def preprocess(self, image: np.ndarray, width: int, height: int) -> Tensor:
        """Resize and normalize a uint8 BGR image into a (1, 3, height, width) RGB tensor."""
        resized = Image.fromarray(image[..., ::-1]).resize(
            (width, height), Image.Resampling.BICUBIC
        )
        pixels = normalize(to_tensor(resized), IMAGENET_MEAN, IMAGENET_STD)
        return pixels[None].to(self.enabled_classes.device)
