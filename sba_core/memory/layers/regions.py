"""Small regions of pointwise work, which `torch.compile` fuses into one kernel each.

Whole blocks are not compiled: each block's adapter hooks would make it compile anew.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

logger = logging.getLogger("sba")


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=True)  # one kernel serves every layer and bucket


def region(function: Function, compiled: bool) -> Function:
    return _compiled(function) if compiled else function


def few_kernels() -> AbstractContextManager[Any]:
    """Turn off duck shapes, or a kernel that first met a square layer would compile again."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


@cache
def can_compile(device: torch.device) -> bool:
    """Try `torch.compile`. Triton on a GPU, or C++ on a CPU, may be there and yet not work."""
    try:
        region(lambda x: x * 2 + 1, compiled=True)(torch.ones(64, device=device))
    except RuntimeError as error:
        logger.info("torch.compile does not work here: %s", error)
        return False
    return True
