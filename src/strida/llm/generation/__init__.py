"""From logits to replies: options, sampling, constraints, and the batch in which requests decode together."""
