"""An HTTP router for vLLM and SGLang fleets that serve long, many-turn agent traffic."""
