"""The limits on input. Each is far above real use, and past it spmdsim refuses at once. docs/limits.md lists them."""

FILE_BYTES = 1 << 30
BRACKET_DEPTH = 1000  # in the text of a module, counting through aliases
NESTING_DEPTH = 64  # regions and calls, one inside another
OPS = 2_000_000  # with a copy of each function for each call
DEVICES = 1 << 20  # in a prediction
THREADS = 8192  # in a run
DRY_RUN_DEVICES = 1 << 16  # each is a Python object, which JAX puts in sets and tuples
HOST_DEVICES = 4096  # forced on this machine
