"""Standard errors, tests and intervals for a least-squares fit."""

from linreg.inference.call import infer
from linreg.inference.result import Inference

__all__ = ["Inference", "infer"]
