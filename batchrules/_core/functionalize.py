"""Derivatives of edited views inside `functionalize(..., remove="mutations_and_views")`.

Autograd finds a view in its base by the view's strides. Here a view is a contiguous copy, whose
strides point to other elements. So autograd is told to repeat the ops that made the view instead.
"""

import threading
from collections.abc import Callable

import torch
from torch._functorch import eager_transforms

from batchrules._core import registry
from batchrules._core.hooks import Patch


class _Replay(threading.local):
    def __init__(self) -> None:
        self.before: dict[int, bool] = {}  # the setting to restore, by the transform's level


_replay = _Replay()


def _enter(stock: Callable[[bool], int], keeps_views: bool) -> int:
    level = stock(keeps_views)
    if not keeps_views:
        _replay.before[level] = torch._C._is_view_replay_enabled()
        torch._C._set_view_replay_enabled(True)
    return level


def _exit(stock: Callable[[], int]) -> int:
    level = stock()
    if level in _replay.before:
        torch._C._set_view_replay_enabled(_replay.before.pop(level))
    return level


registry.followers.append(Patch(eager_transforms, "_func_increment_nesting", _enter).switch)
registry.followers.append(Patch(eager_transforms, "_func_decrement_nesting", _exit).switch)
