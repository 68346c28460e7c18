"""The teacher-student wrapper and the modules that methods are composed of."""

import mmssod.compat  # noqa: F401  (supplies the ops that mmdet.models imports)

# isort: split
from mmssod.models import backbones, filters, heads, losses, necks, refiners, terms
from mmssod.models.detectors.step import Step
from mmssod.models.detectors.teacher_student import TeacherStudent
from mmssod.models.filters import Filter
from mmssod.models.refiners import Refiner
from mmssod.models.terms import Output, Term
from mmssod.structures.boxes import Boxes, Regions
from mmssod.structures.view import View

__all__ = [
    'Boxes',
    'Filter',
    'Output',
    'Refiner',
    'Regions',
    'Step',
    'TeacherStudent',
    'Term',
    'View',
    'backbones',
    'filters',
    'heads',
    'losses',
    'necks',
    'refiners',
    'terms',
]
