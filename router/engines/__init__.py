"""What workers speak: probes, metrics, each handoff's transfer params, and KV events."""

from router.engines.client import EngineClient, StaleConnection, TransportError, is_out_of_sockets
from router.engines.endpoint import RANK_HEADER, Endpoint
from router.engines.handoffs import HANDOFFS
from router.engines.handoffs.base import Fields, Handoff, HandoffError
from router.engines.metrics import EngineMetrics
from router.engines.probe import Engine, Identity
