"""Text to token ids and back: tokenizers, chat templates, and what else comes with a model's weights."""
