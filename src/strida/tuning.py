"""Every number that was chosen for speed, with its reason. None of them can change a result beyond rounding."""

# Open sizes. A plan is tuned for these, and not for the call that happens to come first.
TYPICAL_BATCH = 8  # the first axis of an input that has others
TYPICAL_LENGTH = 128  # tokens or frames: the only other open axis
TYPICAL_SIDE = 512  # pixels: one of several other open axes
AMPLE_SIZE = 64  # a few strided layers can shrink a typical length to nothing, so most choices assume at least this
AMPLE_COLUMNS = 128  # of a product, which are then too many for their padding to decide the tile
AMPLE_PIXELS = 16  # in a row of a stencil, whose deepest layers really are narrow
WINOGRAD_SCALES = (0.25, 1.0, 4.0)  # of the expected pixels; a patch must be good at all these

# Open sizes on a GPU. The tiles of a product are chosen for these multiples of its expected sizes, by these weights.
GPU_SCALES = {1 / 16: 1.0, 1 / 4: 1.0, 1: 4.0, 4: 1.0, 16: 1.0, 64: 1.0}
GPU_ALTERNATIVE_GAIN = 0.15  # in the weighted sum of relative times; less is not worth compiling another kernel
GPU_LONE_GROUPS = 4  # an open row is split if no more groups than this would work, whatever its expected length
GPU_LENGTH_HEADROOM = 4  # and otherwise if so many times its expected length would be
