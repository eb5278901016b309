"""The fields of a job: the array of int64 that is every CPU kernel's one argument."""

# Addresses: of the table, the gradients' addresses, the settings, each tensor's coefficients, and each
# piece's sum of squares.
TABLE, GRADS, SETTINGS, COEFFICIENTS, SUMS = range(5)

# How many tensors and pieces there are.
TENSORS, PIECES = range(5, 7)

# Counters that start each run at zero: pieces claimed, threads started and elements skipped.
CLAIMED, THREADS, SKIPPED = range(7, 10)

# For a factored rule. Addresses: of its two tables, the edges, a lock for each tensor and the threads'
# scratch. Then the number of axes, and the length of one thread's scratch.
MATRICES, AXES, OLD_EDGES, NEW_EDGES, LOCKS, SCRATCH, AXIS_COUNT, SCRATCH_LENGTH = range(10, 18)

FIELDS = 18
