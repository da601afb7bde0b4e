"""The limits past which a model gets a LimitError. Each sits well above what real models need."""

from strida.system import available_memory

MAX_RANK = 32
MAX_NESTING = 32  # subgraphs within subgraphs
MAX_NODES = 1_000_000
MAX_REDUCED = 2**32  # elements in one result; a broadcast takes no memory, and a run cannot stop within a row
PHYSICAL_MEMORY = available_memory()  # the default `memory_limit`
