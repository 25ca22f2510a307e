version: 1
handoff: mooncake
policy: threshold
heavy_threshold: 12000
max_active: auto
aggregators: [{url: "http://a:8100", node: n1, bootstrap_url: "http://a:8998"}]
workers: ["http://a:8101", {url: "http://a:8102", rank: 1}]
model_aliases: {"claude-*": coder}
api_keys: [{name: nightly, key: sample, priority: batch, max_concurrency: 4}]
tuner: {window: 64, table: [[16, 8]]}
limits: {max_body_bytes: 1000}
failures: {max_attempts: 2}
valkey: {url: "valkey://v:6379"}
kubernetes: {selector: app=vllm}
