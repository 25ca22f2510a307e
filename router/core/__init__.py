"""Routing decisions, with no I/O, protocol, clock or global randomness."""
