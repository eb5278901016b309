"""The fields of a job: the array of int64 that is every CPU kernel's one argument."""

# Addresses: of the table, the operands, each group's hyperparameters, each tensor's scalars and
# coefficients, and each piece's sums.
TABLE, OPERANDS, HYPERPARAMS, SCALARS, COEFFICIENTS, SUMS = range(6)

TENSORS, PIECES = range(6, 8)

# Counters that start each run at zero: pieces claimed, threads started and elements skipped.
CLAIMED, THREADS, SKIPPED = COUNTERS = 8, 9, 10

# The address of the threads' scratch, and the length of one thread's.
SCRATCH, SCRATCH_LENGTH = range(11, 13)

# For accumulators. Addresses: of its two tables, the edges and a lock for each tensor. Then the number
# of axes.
MATRICES, AXES, OLD_EDGES, NEW_EDGES, LOCKS, AXIS_COUNT = range(13, 19)

# For sums of lines: the rows in a piece, the pieces in a matrix, and those in a tensor.
HEIGHT, BANDS, PIECES_EACH = range(19, 22)

# For channels-last tensors: the address of what `describe` says of each one's gradient and weights.
CHANNELS = 22

# How many threads run the kernel.
TEAM = 23

FIELDS = 24
