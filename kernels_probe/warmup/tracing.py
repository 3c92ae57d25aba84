"""Watches every module's output, to find where values stop being finite or come close to it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch


class Trace:
    """A context manager. Hooks fire from the inside out, so the first module noted is the innermost."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.non_finite: dict[str, str | None] | None = None
        self.float16_peak: dict[str, Any] | None = None

    def __enter__(self) -> Trace:
        self._hooks = [
            module.register_forward_hook(functools.partial(self._look, name))
            for name, module in self._model.named_modules()
        ]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _look(self, name: str, module: Any, inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple) and output else output
        if self.non_finite or not torch.is_tensor(values) or not values.is_floating_point() or not values.numel():
            return
        largest = float(values.abs().max())
        if math.isfinite(largest):
            if values.dtype == torch.float16 and largest > (self.float16_peak or {"value": 0})["value"]:
                self.float16_peak = {"module": name, "value": largest}
            return
        broken = (
            f"{name}.{weight}"
            for weight, tensor in module.named_parameters()
            if tensor.is_floating_point() and not bool(tensor.float().isfinite().all())
        )
        self.non_finite = {"module": name, "weight": next(broken, None)}
