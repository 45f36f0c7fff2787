"""The kernels that a device launches for a per-device program, and how long each takes.

layouts.py    the order of each array's dimensions in memory, and the copies where two ops disagree
fusion.py     which values reach memory, and which are computed inside the kernels that use them
graph.py      the kernels, with what each reads, writes and waits for
in_place.py   the copies that an update or a loop needs if it may not overwrite its operand
models/       the work in one kernel, by family, and its time on a chip
"""
