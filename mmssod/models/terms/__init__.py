"""Terms: the components of the training loss."""

from mmssod.models.terms.alignment import ContrastiveAlignment, PrototypeAlignment, SiameseAlignment
from mmssod.models.terms.base import Output, Term
from mmssod.models.terms.contrast import ObjectContrast
from mmssod.models.terms.detection import LabeledDetection, PseudoDetection
from mmssod.models.terms.mixing import PseudoMixing

__all__ = [
    'ContrastiveAlignment',
    'LabeledDetection',
    'ObjectContrast',
    'Output',
    'PrototypeAlignment',
    'PseudoDetection',
    'PseudoMixing',
    'SiameseAlignment',
    'Term',
]
