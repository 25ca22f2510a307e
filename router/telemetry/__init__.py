"""What the router tells operators: metrics, the access log, and captured traces. None of them holds prompt text."""
