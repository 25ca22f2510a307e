"""vLLM's NixlConnector, pulling: the aggregator's reply says where the KV is, and the home reads it from there."""

from typing import Any

from router.engines.handoffs.base import Fields, Handoff, HandoffError


class Nixl(Handoff):
    async def prefill_fields(self) -> Fields:
        return {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}

    def decode_fields(self, reply: dict[str, Any]) -> Fields:
        params = reply.get("kv_transfer_params")  # opaque: its keys grow between releases
        if not params:
            raise HandoffError("it returned no kv_transfer_params; start it with the NixlConnector")
        return {"kv_transfer_params": params}
