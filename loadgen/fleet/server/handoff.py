"""vLLM's NIXL and Mooncake connectors. Senders are looked up within the fleet: no address in a request is dialled."""

import asyncio
import math
import secrets
from typing import NamedTuple
from urllib.parse import urlsplit

from loadgen.fleet.api.encoding import Json
from loadgen.fleet.api.options import RequestOptions
from loadgen.fleet.api.requests import GenerationRequest
from loadgen.fleet.model import EngineJob, JobState
from loadgen.fleet.server.rank import LiveJob, Rank
from loadgen.fleet.server.worker import SimulatedWorker

_DEFAULT_LEASE_S = {"nixl": 30.0, "mooncake": 480.0}
_MOONCAKE_WAIT_S = 480.0  # how long a decode leg waits for its prefill leg
_MOONCAKE_POLL_S = 0.005  # of wall time
_FIRST_SIDE_CHANNEL_PORT = 5600


class _PrefillSide(NamedTuple):
    worker: SimulatedWorker
    rank: Rank


class HandoffRole:
    """One request's part in a handoff: the prefill leg, the decode leg, or neither.

    A request has no part unless it has `kv_transfer_params` and its worker has one of the two connectors.
    """

    def __init__(self, worker: SimulatedWorker, options: RequestOptions) -> None:
        self.worker = worker
        self.connector = worker.settings.connector
        self.params = _transfer_params(options) if self.connector in _DEFAULT_LEASE_S else {}
        self.is_prefill_leg = bool(self.params.get("do_remote_decode"))
        self.is_decode_leg = bool(self.params.get("do_remote_prefill"))
        name_field = "remote_request_id" if self.connector == "nixl" else "transfer_id"
        self._prefill_leg_name = str(self.params.get(name_field))

    # The prefill leg

    def prepare_prefill_leg(self, request: GenerationRequest, job: EngineJob) -> None:
        """Give a prefill leg its lease. Mooncake pins blocks only for a request that ends by length."""
        if not self.is_prefill_leg:
            return
        if self.connector == "mooncake":
            if not request.options.ignore_eos and not request.options.min_tokens:
                request.output.ends_by_length = False  # a real model may sample EOS at once, so here it always does
            if not request.output.ends_by_length or "transfer_id" not in self.params:
                return
        job.lease_s = self.worker.settings.lease_s or _DEFAULT_LEASE_S[self.connector]

    def offer_blocks(self, rank: Rank, job: LiveJob, reply_id: str) -> Json | None:
        """Let a decode leg find this ended prefill leg. Return the `kv_transfer_params` for the reply, if any."""
        if not job.lease_s:
            return None
        name = self._prefill_leg_name if self.connector == "mooncake" else f"{reply_id}-{secrets.token_hex(4)}"
        rank.prefill_legs[name] = job
        rank.recent_leg_names.append(name)
        if self.connector == "mooncake":
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            **_nixl_address(self.worker, rank, job),
            "remote_engine_id": rank.engine_id,
            "remote_request_id": name,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_blocks_expiry_time": (job.first_token_s or 0) + job.lease_s,
            "remote_lease_extension": job.lease_s * 2 / 3,
            "remote_registration_generation": 1,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": job.cached_tokens + job.reloaded_tokens,
        }

    # The decode leg

    @property
    def remote_cached_tokens(self) -> int | None:
        """For a decode leg, the cache hit of its prefill leg, which it reports as its own."""
        tokens = self.params.get("remote_prefill_cached_tokens")
        return tokens if self.is_decode_leg and isinstance(tokens, int) else None

    async def attach_source(self, job: LiveJob) -> None:
        """Set a decode leg's `source` to its prefill leg. If the params are wrong, make the transfer fail."""
        if not self.is_decode_leg:
            return
        if self.connector == "mooncake":
            await self._wait_for_prefill_leg()
        # This source is not pinned, so pulling from it fails.
        job.source = EngineJob(prompt_tokens=0, output_tokens=0, blocks=())

        sender = self._find_sender()
        if not sender:
            return
        leg = sender.rank.prefill_legs.get(self._prefill_leg_name)
        if not leg or leg.prompt_id != job.prompt_id:
            return
        if self.connector == "nixl":
            address = _nixl_address(sender.worker, sender.rank, leg)
            if any(self.params.get(field) != value for field, value in address.items()):
                return
        job.source = leg
        job.cross_node = sender.worker.settings.node != self.worker.settings.node

    def decline(self) -> None:
        """Tell the sender to unpin its blocks, since this decode leg has been refused."""
        sender = self._find_sender() if self.is_decode_leg else None
        leg = sender.rank.prefill_legs.get(self._prefill_leg_name) if sender else None
        if leg:
            with self.worker.clock:
                if leg.state is JobState.PINNED:
                    leg.engine.abort(leg)

    async def _wait_for_prefill_leg(self) -> None:
        """Wait until a Mooncake prefill leg has ended. It may come after the decode leg, which never hears it fail."""
        clock = self.worker.clock
        deadline_s = clock.now_s + _MOONCAKE_WAIT_S
        while clock.now_s < deadline_s:
            sender = self._find_sender()
            if not sender or self._prefill_leg_name in sender.rank.recent_leg_names:
                return
            await asyncio.sleep(_MOONCAKE_POLL_S)

    def _find_sender(self) -> _PrefillSide | None:
        """Return the rank whose engine id the params give, if KV can come from its worker."""
        for peer in self.worker.shared.workers:
            if self._can_pull_from(peer):
                for rank in peer.ranks:
                    if rank.engine_id == self.params.get("remote_engine_id"):
                        return _PrefillSide(peer, rank)
        return None

    def _can_pull_from(self, peer: SimulatedWorker) -> bool:
        if not peer.up or peer.settings.connector != self.connector:
            return False
        if peer.settings.engine_version != self.worker.settings.engine_version:
            return False
        if self.connector == "nixl":
            return True
        try:
            address = urlsplit(str(self.params.get("remote_bootstrap_addr")))
            return address.scheme == "http" and address.port == peer.bootstrap.port
        except ValueError:
            return False


def _transfer_params(options: RequestOptions) -> Json:
    """Return a request's `kv_transfer_params`, which vLLM also accepts inside `vllm_xargs`."""
    params = options.kv_transfer_params or (options.vllm_xargs or {}).get("kv_transfer_params")
    return params if isinstance(params, dict) else {}


def _nixl_address(worker: SimulatedWorker, rank: Rank, prefill_leg: LiveJob) -> Json:
    """Return the params that say where a prefill leg's blocks are. Its decode leg must repeat them exactly."""
    blocks = math.ceil(prefill_leg.prompt_tokens / prefill_leg.block_size)
    return {
        "remote_block_ids": [list(range(1, blocks + 1))],
        "remote_host": worker.listener.host,
        "remote_port": _FIRST_SIDE_CHANNEL_PORT + worker.index * len(worker.ranks) + rank.index,
        "remote_num_tokens": prefill_leg.prompt_tokens,
    }
