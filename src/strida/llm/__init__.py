"""Language models: `load` one, then `generate` or `stream` text.

The public interface is the names in `__all__`. The modules of this package may change between releases.
"""

from strida.llm.generation.reply import Reply, Token
from strida.llm.loading import load
from strida.llm.model import LanguageModel
from strida.llm.sequence import Sequence

__all__ = ["LanguageModel", "Reply", "Sequence", "Token", "load"]
