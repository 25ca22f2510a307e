"""The HTTP side. `exchange.py` is one request's life."""
