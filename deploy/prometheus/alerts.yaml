# Each rule holds for any number of router replicas. A fleet is one `job` in one `namespace`, which may be absent.
# `router status` flags the same shares of traffic: see ALERT_SHARES in router/admin/problems.py.
groups:
  - name: prefill-router
    rules:
      - alert: RouterDown
        expr: up{job="router"} == 0 or absent(up{job="router"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A router does not answer Prometheus
          description: >-
            Its clients get no replies, and no other alert can fire for it. Read the end of its log: a config that it
            refuses is named there, with what to change. If it is running, check the address that Prometheus scrapes.

      - alert: RouterHasNoWorkers
        expr: >-
          router_sessions unless on (namespace, job, instance) router_worker_up{role="combined"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A router has no combined worker that is up
          description: >-
            Clients get 503. Engines take minutes to load after a restart; past that, read an engine's log. If the
            engines are healthy, run `router check` where the router runs, to find a wrong address or key.

      - alert: RouterWorkerDown
        expr: min by (namespace, job, worker, role) (router_worker_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A worker is down, ejected or asleep
          description: >-
            Its sessions move to other workers and prefill again there. The router's log says why it was taken out.
            Look in the engine's log and in `nvidia-smi` for a memory or GPU fault, and restart the engine. The router
            takes it back by itself.

      - alert: RouterWorkerSlow
        expr: max by (namespace, job, worker, role) (router_worker_slow) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is far slower than its peers"
          description: >-
            The router sends it less, and tries it again by itself. Look for throttling in `nvidia-smi -q`, and for
            another process on its GPUs. If they are of another kind, give the worker its own `profile`.

      - alert: RouterSideWorkFailing
        expr: >-
          sum by (namespace, job, instance, file) (rate(router_dropped_lines_total[5m])) > 0
          or sum by (namespace, job, instance, task) (rate(router_task_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A router's {{ $labels.file }}{{ $labels.task }} keeps failing"
          description: >-
            Requests are still served, and the work resumes by itself. Look for a full disk or a stalled log shipper.
            For a task, the router's log has the cause.

      - alert: RouterErrors
        expr: >-
          sum by (namespace, job) (rate(router_requests_total{outcome=~"error|cut"}[5m]))
          / sum by (namespace, job) (rate(router_requests_total{outcome!="bad_request"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests fail
          description: >-
            These are errors and cut streams, and no refusals. The access log names the `error` and the worker of each,
            so drain and restart the one that keeps appearing. `no_worker` means that all of a model's workers are down.

      - alert: RouterFirstTokensLate
        expr: >-
          sum by (namespace, job) (rate(router_first_tokens_total{priority="interactive", timing="late"}[5m]))
          / sum by (namespace, job) (rate(router_first_tokens_total{priority="interactive"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: TTFT is late for over 10% of interactive replies
          description: >-
            Late is past `ttft_target_s` plus twice the prompt's own prefill time, so long prompts alone do not cause
            this. If one worker has the backlog, drain it and check its GPU. If all do, or requests are queued in the
            router, the fleet is past its capacity: size it with `loadgen capacity` on a captured trace.

      - alert: RouterAggregatorSaturated
        expr: >-
          avg_over_time((min by (namespace, job) (max by (namespace, job, worker) (
            router_worker_prefill_backlog_tokens{role="aggregator"} and router_worker_up == 1
          )) > bool 0)[10m:15s]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Every aggregator is busy over 90% of the time
          description: >-
            Heavy prefills wait, or overflow onto combined workers and stall the replies there. If most offloads have
            the reason `cold`, sessions are losing their cache: fix that first. Otherwise add an aggregator or raise
            `heavy_threshold`; `loadgen capacity --aggregators 1 --aggregators 2` compares the splits.

      - alert: RouterHandoffsFailing
        expr: >-
          sum by (namespace, job) (increase(router_handoffs_total{outcome!~"completed|abandoned"}[10m])) >= 2
          and sum by (namespace, job) (rate(router_handoffs_total{outcome!~"completed|abandoned"}[10m]))
          / sum by (namespace, job) (rate(router_handoffs_total{outcome!="abandoned"}[10m])) > 0.1
        labels: {severity: warning}
        annotations:
          summary: Over 10% of handoffs fail
          description: >-
            Clients see no error, but homes do the heavy prefills themselves. `prefill_failed` and `prefill_late`
            point to the aggregator, `no_loader` to the pool, and `decode_failed` to the home's connector. Run
            `router check`, which makes a handoff to each worker and names the flag to change.

      - alert: RouterKvNotArriving
        expr: >-
          sum by (namespace, job) (increase(router_transfers_total{result="recomputed"}[10m])) >= 2
          and sum by (namespace, job) (rate(router_transfers_total{result="recomputed"}[10m]))
          / sum by (namespace, job) (rate(router_transfers_total[10m])) > 0.1
        labels: {severity: warning}
        annotations:
          summary: Handoffs seem to work, but homes recompute the KV
          description: >-
            By the homes' own counters, over 10% of transfers brought nothing, so those prompts were prefilled twice.
            Look in a home's log for a failed handshake or an expired lease, check that it can reach the aggregator's
            side channel, bootstrap port or store, and run `router check`.

      - alert: RouterHandoffsBarred
        expr: max by (namespace, job, aggregator) (max_over_time(router_handoff_barred[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router keeps an aggregator from handing off to some workers
          description: >-
            Their engine versions differ, or their transfers keep failing; the router's log says which, and
            `router status` lists the pairs. Bring both sides to one version, or fix what `router check` finds. The
            bar lifts by itself. It is expected during a rolling upgrade of the engines.

      - alert: RouterCacheThrash
        expr: >-
          sum by (namespace, job) (rate(router_later_turn_tokens_total{cache="miss"}[10m])) > 1000
          and sum by (namespace, job) (rate(router_later_turn_tokens_total{cache="miss"}[10m]))
          / sum by (namespace, job) (rate(router_later_turn_tokens_total[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sessions lose their cache between turns
          description: >-
            Later turns miss on over half of their prompts. The status page and `router status` give the causes, and
            what to do about each. If the cause is unknown, prefix caching may be off, and `router check` tests that.

      - alert: RouterPoolDown
        expr: min by (namespace, job, pool) (router_kv_pool_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A KV pool is down, or its loads keep failing
          description: >-
            Requests are served, but sessions stay at home, and what leaves a GPU is prefilled again, so the fleet
            carries much less. Read the logs of the pool's master and of the process that holds its memory, and
            restart the one that failed. The router takes the pool back by itself.

      - alert: RouterPoolMissing
        expr: >-
          sum by (namespace, job, pool) (increase(router_kv_pool_loads_total{result="missed"}[10m])) >= 5
          and sum by (namespace, job, pool) (rate(router_kv_pool_loads_total{result="missed"}[10m]))
          / sum by (namespace, job, pool) (rate(router_kv_pool_loads_total[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 20% of the loads expected from a KV pool are prefilled instead
          description: >-
            If the KV pool dashboard shows evictions, the pool is too small: give it more memory, or add a node. If
            not, engines cannot read it, or differ in model name, block size or parallel layout: run `router check`.

      - alert: RouterPoolSlow
        expr: >-
          avg by (namespace, job, pool) (router_kv_pool_load_tokens_per_second and router_kv_pool_up == 1) < 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A KV pool loads under 10,000 tokens a second
          description: >-
            That is about as fast as an H20 prefills the default model, so the pool saves little. Check that it uses
            RDMA and that the link is not saturated; `router check` times a load. Without RDMA, go back to private
            tiers. For another model or GPU, set this threshold to its prefill rate.

      - alert: RouterRefusingSessions
        expr: >-
          sum by (namespace, job, key) (rate(router_admissions_total{result="refused"}[5m]))
          / sum by (namespace, job, key) (rate(router_admissions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of a key's new sessions are refused
          description: >-
            The fleet is full, and the router keeps new sessions out so that the running ones stay on time.
            `router_saturation` says how many times larger the fleet would have to be. Add workers or host memory for
            KV, raise this key's `weight`, or give bulk clients `on_overload: wait`.

      - alert: RouterQueueGrowing
        expr: >-
          sum by (namespace, job) (avg_over_time(router_queued_requests{priority="interactive"}[2m])) > 5
          and sum by (namespace, job) (deriv(router_queued_requests{priority="interactive"}[10m])) >= 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Interactive requests are queued in the router, and their number is not falling
          description: >-
            Work arrives faster than the fleet does it, and at `max_queue` clients get 429. Bring back any worker
            that is down, add workers, or give bulk clients a `batch` key. If workers are idle meanwhile, `max_active`
            is too low.

      - alert: RouterKvEventsLost
        expr: sum by (namespace, job, instance) (increase(router_kv_index_drops_total{cause="gap"}[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: A router keeps missing KV events
          description: >-
            After each gap it forgets what that worker holds, so warm turns are taken for cold ones. Give the engines
            a `replay_endpoint` that the router can reach, and check that the router is not short of CPU.

      - alert: RouterValkeyDown
        expr: router_valkey_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica is not sharing through Valkey
          description: >-
            It still serves, but does not hear of the other replicas' sessions and load, so hits and balance suffer.
            Check the server, and the replica's `valkey.url` and password. It reconnects by itself.

      - alert: RouterDiscoveryDown
        expr: router_kubernetes_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot watch the engines' pods
          description: >-
            It keeps the workers that it knows, and misses new ones. Its log has the API server's answer. Check that
            its service account may list and watch pods in the engines' namespace.
