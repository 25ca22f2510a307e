# vLLM or SGLang engines with no handoff and no store. No KV moves between them, but sessions still keep their homes,
# and cold prefills are placed and paced so that they stall few replies.
# With AGGREGATORS=0 and no pool, any stack runs this way. `loadgen fleet --workers 4 --handoff none` simulates it.
version: 1

workers:
  - http://127.0.0.1:8100
  - http://127.0.0.1:8101
  - http://127.0.0.1:8102
  - http://127.0.0.1:8103
