"""What torchweld is compared with."""

import logging
import warnings

import torch

EAGER, STOCK, FLAGS, WELDED = "eager", "torch.compile", "best flags", "torchweld"
REGIONAL, TUNED, BY_HAND, CACHED = "regional", "tuned", "by hand", "from its cache"
BACKGROUND = "by its worker"


def use_best_flags(**more: object) -> None:
    """Dynamo's settings that remove the most graph breaks, as far as this release has them."""
    silenced = ("debug", "info", "warning", "error", "warning_once", "info_once")
    flags = {
        "capture_scalar_outputs": True,
        "capture_dynamic_output_shape_ops": True,
        "allow_rnn": True,
        "allow_unspec_int_on_nn_module": True,
        "reorderable_logging_functions": {print, warnings.warn},
        "ignore_logging_functions": {getattr(logging.Logger, name, logging.Logger.debug) for name in silenced},
    }
    for name, value in (flags | more).items():
        if hasattr(torch._dynamo.config, name):
            setattr(torch._dynamo.config, name, value)
