"""Readers of request traces, the built-in workload, and the workloads made from either."""
