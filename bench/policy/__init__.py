"""Every figure in docs/benchmarks.md: `make bench-policy TRACES=folder`."""
