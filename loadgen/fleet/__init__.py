"""The engine model, and HTTP servers around it that stand in for vLLM and SGLang."""
