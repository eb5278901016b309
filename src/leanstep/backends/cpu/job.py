"""The fields of a job: the array of int64 that is every CPU kernel's one argument."""

# Addresses: of the table, the gradients' addresses, each group's hyperparameters, each tensor's scalars and
# coefficients, and each piece's sums.
TABLE, GRADS, HYPERPARAMS, SCALARS, COEFFICIENTS, SUMS = range(6)

TENSORS, PIECES = range(6, 8)

# Counters that start each run at zero: pieces claimed, threads started and elements skipped.
CLAIMED, THREADS, SKIPPED = range(8, 11)

# For accumulators. Addresses: of its two tables, the edges, a lock for each tensor and the threads'
# scratch. Then the number of axes, and the length of one thread's scratch.
MATRICES, AXES, OLD_EDGES, NEW_EDGES, LOCKS, SCRATCH, AXIS_COUNT, SCRATCH_LENGTH = range(11, 19)

FIELDS = 19
