"""Running models: plans, control flow on the host, state and caches."""
