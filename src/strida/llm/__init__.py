"""Language models: `load` one, then `generate` or `stream` text.

The public interface is the names in `__all__`. The modules of this package may change between releases.
"""

from strida.llm.generation.reply import Token
from strida.llm.generation.request import Completion, Request
from strida.llm.loading import load
from strida.llm.model import LanguageModel
from strida.llm.sequence import Sequence

__all__ = ["Completion", "LanguageModel", "Request", "Sequence", "Token", "load"]
