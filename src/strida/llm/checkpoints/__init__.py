"""How the files of each family of language models become an architecture and its weights."""
