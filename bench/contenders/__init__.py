"""The same workloads, once for each library.

A workload is an async generator that takes a number of operations. It sets up, yields, does the
operations, yields again and tears down. Only the middle part is timed, and it checks its result.
"""

RING_SIZE = 1000
BYSTANDERS = 3_000  # idle actors beside a flood of tells, which the garbage collector must visit
