"""The fields of a job: the array of int64 that is every CPU kernel's one argument."""

# Addresses: of the table, the gradients' addresses, the settings, each tensor's coefficients and two norms,
# and each piece's two sums of squares.
TABLE, GRADS, SETTINGS, COEFFICIENTS, NORMS, SUMS = range(6)

# How many tensors and pieces there are, and whether the step is to be counted.
TENSORS, PIECES, COMMIT = range(6, 9)

# Counters that start each run at zero: pieces claimed, threads started and elements skipped.
CLAIMED, THREADS, SKIPPED = range(9, 12)

# For a factored rule. Addresses: of its two tables, the edges, a lock for each tensor and the threads'
# scratch. Then the number of axes, and the length of one thread's scratch.
MATRICES, AXES, OLD_EDGES, NEW_EDGES, LOCKS, SCRATCH, AXIS_COUNT, SCRATCH_LENGTH = range(12, 20)

FIELDS = 20
