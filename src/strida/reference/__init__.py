"""The primitives in plain NumPy: it folds constants, and is `device="reference"`."""

from strida.reference.evaluator import Evaluator, value_of

__all__ = ["Evaluator", "value_of"]
