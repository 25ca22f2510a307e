# Plain vLLM or SGLang engines, with no KV connector and no store. No KV moves, but sessions still keep their homes,
# and cold prefills are placed and paced so that they stall few replies.
# With AGGREGATORS=0 in deploy/node.env, any stack runs this way. `loadgen fleet --workers 4 --handoff none` simulates it.
version: 1

workers:
  - http://127.0.0.1:8100
  - http://127.0.0.1:8101
  - http://127.0.0.1:8102
  - http://127.0.0.1:8103
