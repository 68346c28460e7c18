"""Training hooks."""

from mmssod.engine.hooks.checkpoint import SafeCheckpointHook
from mmssod.engine.hooks.ema import EMATeacherHook
from mmssod.engine.hooks.logger import RunLoggerHook
from mmssod.engine.hooks.monitor import PseudoLabelMonitor

__all__ = ['EMATeacherHook', 'PseudoLabelMonitor', 'RunLoggerHook', 'SafeCheckpointHook']
