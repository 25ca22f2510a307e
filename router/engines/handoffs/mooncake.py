"""vLLM's MooncakeConnector: the router names the transfer on both legs, and tells the home whom to ask."""

import uuid
from typing import Any

import msgspec
from yarl import URL

from router.engines.client import TransportError
from router.engines.handoffs.base import Fields, Handoff, HandoffError

BOOTSTRAP_PORT = 8998


class _Rank(msgspec.Struct):
    engine_id: str


class Mooncake(Handoff):
    advice = (
        """Start both with --kv-transfer-config '{"kv_connector":"MooncakeConnector","kv_role":ROLE}', where ROLE is """
        '"kv_producer" on aggregators and "kv_consumer" on the others. The router and the combined workers must both '
        "reach the aggregator's bootstrap_url, whose port is its VLLM_MOONCAKE_BOOTSTRAP_PORT. If the engines have "
        "another connector, change --handoff."
    )
    _source: dict[str, str]

    async def prefill_fields(self) -> Fields:
        sender = self._sender.endpoint
        host = URL(sender.url).host or ""
        url = sender.bootstrap_url or str(URL.build(scheme="http", host=host, port=BOOTSTRAP_PORT))
        # Asked for every handoff: the id changes when the engine restarts, and the call is cheap beside a prefill.
        try:
            _, body = await self._client.call(url + "/query")
            engine_id = msgspec.json.decode(body, type=dict[int, _Rank])[sender.rank or 0].engine_id
        except (*TransportError, msgspec.DecodeError, KeyError):
            raise HandoffError(f"no Mooncake bootstrap server answers at {url}; set its bootstrap_url") from None
        name = uuid.uuid4().hex
        self._source = {"transfer_id": name, "remote_bootstrap_addr": url, "remote_engine_id": engine_id}
        return {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": name}}

    def decode_fields(self, reply: dict[str, Any]) -> Fields:
        # The home would wait eight minutes for the blocks of a leg that did not end by length.
        if not _ended_by_length(reply):
            raise HandoffError("the prefill leg did not end by length, so its KV was dropped")
        return {"kv_transfer_params": {"do_remote_decode": False, "do_remote_prefill": True, **self._source}}


def _ended_by_length(reply: dict[str, Any]) -> bool:
    match reply:
        case {"choices": [{"finish_reason": reason}]} | {"stop_reason": reason} | {"status": reason}:
            return reason in ("length", "max_tokens", "incomplete")
    return False
