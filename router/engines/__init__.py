"""How the router talks to workers: one adapter for each kind of engine, and the calls that all kinds share.

All that is particular to an engine is in its adapter: vllm.py, sglang.py, or generic.py for any other server. base.py
lists what an adapter can say. Other packages never ask which engine a worker runs. They ask `backend.adapter`.

To handle a new quirk of an engine:

- If base.py has a member for it, override that member in the engine's adapter. For example, `request_edits` changes or
  removes fields of a request's body, and `parse_metrics` knows the names of the metrics. Nothing else in the router
  changes.
- If not, add a member to base.py, named for the behaviour and with today's behaviour as its default. Override it in the
  engine's adapter, and read it at the one place that must act differently.
- A field that an engine adds to its replies is read by the route's dialect (router/protocols/dialects), whichever
  engine sent it.

Then add a row to a table of tests/router/engines/test_adapters.py, and list any change to a request in docs/api.md. If
a real engine has the quirk, give it to the simulated fleet too: loadgen/fleet/api/quirks.py says how.

To add an engine, name it in identity.py, write its adapter, and list that in adapters.py.

late_system.py is a part of vLLM's adapter. The other files are the same for every engine:

- client.py, connections.py and endpoint.py: calls, the connections that carry them, and addresses.
- probe.py, identity.py and metrics.py: what a worker is, and how it is doing.
- slicing.py and token_ids.py: prefilling a long prompt in slices.
- event_source.py, event_stream.py and events.py: finding, following and decoding KV events.
- handoffs/ and kv_pools.py: moving KV between workers, directly or through a shared pool.
"""

from router.engines.adapters import ADAPTERS
from router.engines.base import EngineAdapter, Marks, ServerFlags
from router.engines.client import (
    EngineClient,
    KeyRefused,
    TransportError,
    Unhealthy,
    is_out_of_sockets,
)
from router.engines.connections import StaleConnection, WorkerResponse
from router.engines.endpoint import RANK_HEADER, Endpoint
from router.engines.event_source import EventSource, NoEvents, find_event_source
from router.engines.events import session_tag
from router.engines.handoffs import HANDOFFS
from router.engines.handoffs.base import Fields, Handoff, HandoffError, KvSender
from router.engines.handoffs.store import StoreHandoff
from router.engines.handoffs.write_time import LONGEST_WRITE_S, WriteTimeEstimator
from router.engines.identity import Engine, Identity
from router.engines.kv_pools import PoolMetrics, scrape_pool
from router.engines.metrics import EngineMetrics
from router.engines.probe import generate_a_token, identify
from router.engines.slicing import fetch_token_ids, make_slice
from router.engines.token_ids import NoTokenIds, RawFields, TokenIds
from router.engines.vllm import PRIORITY_HEADER
