"""The emitter for GPUs, on which a team of threads takes one run.

A team is one thread, or a whole block of at least a warp. `partitions` divides each nest among its
threads, and `searching` looks for a better division of a large one. `placement` gives each array a
kind of memory, and `spans` its place there. `barriers` finds where the threads must wait for each
other, and `emitting` writes the loops.
"""
