"""Small studies, each of which answers one question about a trace, a model or an engine."""
