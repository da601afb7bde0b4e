"""Training on the device: a `Trainer` for any loaded model, its optimisers, and ways to adapt a model first.

The public interface is the names in `__all__`. The modules of this package may change between releases.
"""

from strida.train.adapting import add_lora, replace_head
from strida.train.fitting import Epoch, Evaluation
from strida.train.optimizers import SGD, Adam, AdamW, cosine_schedule, linear_schedule
from strida.train.trainer import NotFinite, Trainer
from strida.train.weights import candidates

__all__ = [
    "SGD", "Adam", "AdamW", "Epoch", "Evaluation", "NotFinite", "Trainer", "add_lora", "candidates", "cosine_schedule",
    "linear_schedule", "replace_head",
]  # fmt: skip
