# A rehearsal on a laptop, at ten times the speed:
#   loadgen fleet --workers 4 --speed 10
#   router serve --config configs/simulated.yaml
#   loadgen replay agentic --url http://127.0.0.1:8000 --speed 10 --load 0.15 --span 300
version: 1
# The same as the fleet's and the replay's. Never set it in front of real engines.
speed: 10
# Keeps the terminal quiet.
access_log: false

aggregators:
  - http://127.0.0.1:8100
workers:
  - http://127.0.0.1:8101
  - http://127.0.0.1:8102
  - http://127.0.0.1:8103
