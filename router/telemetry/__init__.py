"""What the router tells operators: metrics, logs, recent requests, traces and spans. None holds prompt text."""

from router.telemetry.capture import Capture
from router.telemetry.history import EndedRequest, RequestHistory, ended_since
from router.telemetry.key_privacy import HIDDEN_KEY, KeyView, WithKeysHidden
from router.telemetry.lines import AccessLog, LineWriter, LogHandler
from router.telemetry.metrics import Metrics
from router.telemetry.observer import Observer, RequestTrace
from router.telemetry.record import MissCause, Outcome, RequestRecord, is_on_time, reused_tokens
from router.telemetry.registry import NO_VALUE, MetricRegistry
from router.telemetry.timeline import Span, Timeline
