"""The kernel IR, the maths and formulas written in it, and its emitter."""
