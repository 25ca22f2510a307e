"""The policies that a config can name. A new one is a file here and an entry below."""

from router.core.policies.aggregate import aggregate
from router.core.policies.round_robin import round_robin
from router.core.policies.sticky import sticky
from router.core.policies.threshold import threshold
from router.core.view import Policy

POLICIES: dict[str, Policy] = {
    "aggregate": aggregate,
    "threshold": threshold,
    "sticky": sticky,
    "round-robin": round_robin,
}
DEFAULT_POLICY = "aggregate"
