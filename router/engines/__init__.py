"""What workers speak: probes, metrics, each handoff's transfer params, and KV events."""

from router.engines.client import EngineClient, StaleConnection, TransportError, is_out_of_sockets
from router.engines.endpoint import RANK_HEADER, Endpoint
from router.engines.handoffs import HANDOFFS
from router.engines.handoffs.base import Fields, Handoff, HandoffError, Sender
from router.engines.handoffs.store import Store
from router.engines.handoffs.write_time import WriteTime
from router.engines.metrics import EngineMetrics
from router.engines.probe import Engine, Identity
