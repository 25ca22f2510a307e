"""The policies that a config can name. A new one is a function and an entry below."""

from router.core.policies.aggregate import aggregate
from router.core.policies.plain import round_robin, sticky, threshold
from router.core.view import Policy

POLICIES: dict[str, Policy] = {
    "aggregate": aggregate,
    "threshold": threshold,
    "sticky": sticky,
    "round-robin": round_robin,
}
