"""Patches that make MMDetection 3.3 run on current PyTorch. Import before `mmdet.models`."""

import warnings

from mmssod.compat import configs, import_system, ops, pretrained

configs.install()
import_system.install()
ops.install()
pretrained.install()
# MMDetection's point generators omit `indexing`, whose default is correct for them.
warnings.filterwarnings('ignore', 'torch.meshgrid')
# MMDetection's DETR head passes its class weights to `new_tensor` as a tensor.
warnings.filterwarnings('ignore', 'To copy construct from a tensor', module=r'mmdet\.')
# CSPNeXt's and CSPDarknet's layers disable autocast by its deprecated name.
warnings.filterwarnings('ignore', r'`torch\.cuda\.amp\.autocast', module=r'mmdet\.')
# MMDetection has invalid escape sequences, which Python reports when it finds no .pyc file.
# `module` is matched against the file path before Python 3.15, and the module name since.
warnings.filterwarnings('ignore', category=SyntaxWarning, module=r'(.*/)?mm(det|cv|engine)[./]')
# Channels-last 1x1 kernels differ from their gradients only in the strides of size-1 dimensions.
warnings.filterwarnings('ignore', 'Grad strides do not match bucket view strides')
