"""The emitter for GPUs, on which a team of threads takes one run.

A team is one thread, or a whole block of at least a warp. `partitions` divides each nest among its
threads, `placement` gives each array a kind of memory, `barriers` finds where the threads must wait
for each other, and `emitting` writes the loops.
"""
