"""The driver, and each way in which a GPU goes missing."""

from .driver import check_driver_works
from .visibility import check_gpus_are_visible

__all__ = ["check_driver_works", "check_gpus_are_visible"]
