"""Fault injection hooks and terms, and modules with extra state."""

import os
import random
import resource
import signal

import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.dist import get_rank
from mmengine.hooks import Hook

from mmssod.models.filters import Filter
from mmssod.models.terms import Output, Term


@HOOKS.register_module(force=True)
class FaultInjectionHook(Hook):
    """Run `ACTIONS[action]` on `rank` when the hook method `point` is called at `step`."""

    def __init__(self, action, step, point='before_train_iter', rank=0):
        def inject_fault(runner, **kwargs):
            if (runner.iter, runner.rank) == (step, rank):
                ACTIONS[action]()

        setattr(self, point, inject_fault)


ACTIONS = {
    'SIGTERM': lambda: os.kill(os.getpid(), signal.SIGTERM),
    'SIGKILL': lambda: os.kill(os.getpid(), signal.SIGKILL),
    'Ctrl-C': lambda: os.killpg(0, signal.SIGINT),
    'fill disk': lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
}


@HOOKS.register_module(force=True)
class RankStateDumpHook(Hook):
    def after_train(self, runner):
        torch.save(runner.model.state_dict(), f'{runner.work_dir}/rank_{runner.rank}.pt')


@MODELS.register_module(force=True)
class NonFiniteLossTerm(Term):
    """Make the loss, gradient or a buffer non-finite, or exhaust memory, at `steps` on `rank`."""

    views = ('labeled',)

    def __init__(self, steps, kind='loss', rank=0):
        super().__init__()
        self.steps, self.kind, self.rank = steps, kind, rank
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.register_buffer('memory', torch.zeros(()))

    def forward(self, step):
        loss, self.memory = self.scale * 1e-3, self.memory + 1
        if step.iteration in self.steps and get_rank() == self.rank:
            if self.kind == 'loss':
                loss = loss * torch.nan
            elif self.kind == 'gradient':
                loss = (self.scale - self.scale.detach()).sqrt()
            elif self.kind == 'buffer':
                self.memory.fill_(torch.inf)
            else:
                torch.empty(2**60, dtype=torch.uint8)
        return Output({'': loss})


@MODELS.register_module(force=True)
class ImageCacheTerm(Term):
    """Term whose loss depends on a growing per-rank image cache, as a mixup term's does."""

    views = ('labeled',)

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.images = []

    def get_extra_state(self):
        return {'images': self.images, 'count': len(self.images), 'note': None}

    def set_extra_state(self, state):
        self.images = list(state['images'])

    def forward(self, step):
        self.images.append(step.views['labeled'].images[0, :, : len(self.images) + 1].clone())
        target = random.choice(self.images).mean() + self.images[0].mean()
        return Output({'': (self.scale - target) ** 2})


@MODELS.register_module(force=True)
class CallCountingFilter(Filter):
    """Stateful filter that drops all boxes on every third call, and always on `empty_rank`."""

    def __init__(self, empty_rank=None):
        super().__init__()
        self.empty_rank, self.calls = empty_rank, torch.zeros(0)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state

    def forward(self, step, boxes):
        self.calls = torch.cat([self.calls, torch.ones(1)])
        return boxes.valid & (len(self.calls) % 3 != 2 and get_rank() != self.empty_rank)
