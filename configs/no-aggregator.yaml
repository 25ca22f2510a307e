# Ordinary vLLM or SGLang servers. Start from this file. No KV moves between the servers, but each session stays on the
# one that has its cache, and long prefills are sliced so that they stall few replies.
# With AGGREGATORS=0 and no pool, any stack runs this way. `loadgen fleet --workers 4 --handoff none` simulates it.
version: 1

# Claude Code asks for these models. Name the model that your servers have.
model_aliases: {"claude-*": Qwen/Qwen3-Coder-30B-A3B-Instruct}

workers:
  - http://127.0.0.1:8100
  - http://127.0.0.1:8101
  - http://127.0.0.1:8102
  - http://127.0.0.1:8103
