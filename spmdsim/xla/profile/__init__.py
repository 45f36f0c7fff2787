"""What `jax.profiler` wrote: the kernels that really ran, each on its HLO instruction and the user's line.

xplane.py         the file
programs.py       the programs in it, on a GPU, a TPU or the CPU
attribution.py    which instruction launched each kernel
instructions.py   an instruction's work, for the cost's models
measured.py       `read_profile`, and measured times beside estimated ones
"""
