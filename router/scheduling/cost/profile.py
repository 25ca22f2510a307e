"""What one GPU, model and link cost. The cost model, the simulator and the studies all read this type."""

from pydantic import BaseModel, Field

from router.util.versions import Version1


class Profile(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True):
    """The speeds and sizes of one model on one kind of GPU, as a profile file gives them."""

    version: Version1 = Field(1, description="The version of this format")
    name: str = Field(description="Its label in reports")
    estimated: bool = Field(False, description="Whether its times come from data sheets, with nothing measured")
    tokenize_token_s: float = Field(2e-6, ge=0, description="Time to tokenize each token of a prompt, cached or not")
    prefill_token_s: float = Field(gt=0, description="Prefill time for each new token")
    prefill_pair_s: float = Field(ge=0, description="Attention time for each pair of a new and an earlier token")
    prefill_step_s: float = Field(0, ge=0, description="Extra time of a step that prefills more than one token")
    step_base_s: float = Field(gt=0, description="Fixed time of an engine step")
    step_experts_s: float = Field(ge=0, description="Time to read every expert's weights; 0 for a dense model")
    step_expert_share: float = Field(gt=0, le=1, description="Share of the experts that one token touches")
    step_request_s: float = Field(0, ge=0, description="Time that each decoding request adds to a step")
    step_token_s: float = Field(ge=0, description="Time to read one token's KV in a step")
    step_reread_share: float = Field(
        1, ge=0, le=1, description="Multiplies `step_token_s` for KV that another reply reads in the same step"
    )
    transfer_base_s: float = Field(ge=0, description="Fixed time of a KV transfer")
    kv_token_bytes: int = Field(gt=0, description="Size of one token's KV")
    link_bytes_per_s: float = Field(gt=0, description="Speed of the link between workers on one node")
    cross_node_bytes_per_s: float | None = Field(None, gt=0, description="Speed between nodes, where it is lower")
    kv_tokens: int = Field(gt=0, description="KV capacity of a worker")
    host_kv_tokens: int = Field(0, ge=0, description="KV capacity of a worker's host memory; 0 for no offload")
    host_bytes_per_s: float = Field(25e9, gt=0, description="Reload speed from host memory (PCIe 4.0 x16)")
    pool_bytes_per_s: float = Field(10e9, gt=0, description="Load speed from a KV pool")
    load_base_s: float = Field(0.005, ge=0, description="Fixed time of a load from host memory or a pool")
    write_s: float = Field(0.3, ge=0, description="Time from a prefill's end until host memory or a pool has its KV")
    block_size: int = Field(gt=0, description="Tokens in a cache block")
    step_budget: int = Field(gt=0, description="Most tokens in an engine step")
    context: int = Field(gt=0, description="Most tokens in a prompt and its reply")

    def prefill_s(self, new: float, cached: float = 0) -> float:
        """Return the time to prefill `new` tokens after `cached` ones."""
        mean_context = cached + new / 2
        return new * (self.prefill_token_s + self.prefill_pair_s * mean_context)

    def step_s(self, batch_size: int, tokens: float) -> float:
        """Return the time of one decode step for `batch_size` requests that hold `tokens` in all."""
        experts_touched = 1 - (1 - self.step_expert_share) ** batch_size
        shared_s = self.step_base_s + self.step_experts_s * experts_touched
        return shared_s + self.step_request_s * batch_size + self.step_token_s * tokens

    def transfer_s(self, tokens: float, cross_node: bool = False) -> float:
        """Return the time to move this many tokens' KV from one worker to another."""
        bytes_per_s = self.link_bytes_per_s
        if cross_node and self.cross_node_bytes_per_s:
            bytes_per_s = self.cross_node_bytes_per_s
        return self.transfer_base_s + tokens * self.kv_token_bytes / bytes_per_s

    def reload_s(self, tokens: float) -> float:
        """Return the time to load this many tokens' KV from host memory."""
        return self._load_s(tokens, self.host_bytes_per_s)

    def pool_load_s(self, tokens: float) -> float:
        """Return the time to load this many tokens' KV from a pool."""
        return self._load_s(tokens, self.pool_bytes_per_s)

    def _load_s(self, tokens: float, bytes_per_s: float) -> float:
        if not tokens:
            return 0.0
        return self.load_base_s + tokens * self.kv_token_bytes / bytes_per_s
