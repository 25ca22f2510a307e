# One 8×H20 node: GPU 0 is the aggregator, and GPUs 1 to 7 are combined workers. vLLM with NIXL.
version: 1
profile: h20-qwen3-coder-30b
handoff: nixl
heavy_threshold: 20000

aggregators:
  - http://127.0.0.1:8100
workers:
  - http://127.0.0.1:8101
  - http://127.0.0.1:8102
  - http://127.0.0.1:8103
  - http://127.0.0.1:8104
  - http://127.0.0.1:8105
  - http://127.0.0.1:8106
  - http://127.0.0.1:8107
