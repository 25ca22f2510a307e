"""`make soak`: many requests through a real `router serve`, while workers fail and clients leave at random.

The last worker is spared every fault, and the router may try all the workers. So some worker can always serve, and any
request that fails before its first token is the router's fault. The exception is one that chanced to meet two workers'
deaths, which the router must take for their cause.

__main__.py       the run, its result and the checks at its end
clients.py        the conversations, and the check of each reply
router.py         the router under test
worker_faults.py  faults of the workers
router_faults.py  faults of the router's own machine, and hostile clients
"""
