"""Backends: what each can run, and how a model is lowered to it."""

from workbench.errors import unknown
from workbench.targets.xnnpack import XNNPACK

TARGETS = {target.name: target for target in [XNNPACK()]}


def find_target(name: str) -> XNNPACK:
    if name not in TARGETS:
        raise unknown("target", name, TARGETS)
    return TARGETS[name]
