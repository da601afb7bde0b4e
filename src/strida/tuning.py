"""Every number that was chosen for speed, with its reason. None of them can change a result beyond rounding."""

# Open sizes. A plan is tuned for these, and not for the call that happens to come first.
TYPICAL_BATCH = 8  # the first axis of an input that has others
TYPICAL_LENGTH = 128  # tokens or frames: the only other open axis
TYPICAL_SIDE = 512  # pixels: one of several other open axes
