# Qwen3-Coder-30B-A3B on one H20. A model built on reported figures, not on our own GPU measurements.
version: 1
name: h20-qwen3-coder-30b

# Fitted to cold prefills reported by the agentic-kvc project (unreviewed): 2k tokens 0.143 s, 8k 0.583, 16k 1.54,
# 32k 4.52, 64k 15.6, 128k 57.0. Charging attention to cached tokens too is our extension.
prefill_token_s: 48.0e-6
prefill_pair_s: 6.0e-9

# Our model. It gives the reported 7 ms at batch 1 and 16k tokens, and is slower than the reported 7.7 ms at batch 8.
step_base_s: 5.5e-3
step_experts_s: 17.0e-3
step_expert_share: 0.0625
step_token_s: 2.9e-8

# Reported for warm Mooncake RDMA: 25 Gbit/s.
transfer_base_s: 0.035
kv_token_bytes: 98304
link_bytes_per_s: 3125000000

# Our estimate for 96 GB less the weights.
kv_tokens: 280000
block_size: 512
step_budget: 8192
context: 131072
