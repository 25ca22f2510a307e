"""What an API key may use: its models, and its tokens a minute."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from router.dialects import ApiError
from router.proxy.parser import ParsedRequest
from router.proxy.settings import ApiKey
from router.runtime import Clock


def may_use(key: ApiKey | None, model: str) -> bool:
    return not (key and key.models) or any(fnmatchcase(model, pattern) for pattern in key.models)


def check_model(key: ApiKey | None, parsed: ParsedRequest) -> None:
    """By the name that workers list, so that no alias leads past the limit. SGLang takes an adapter in `lora_path`."""
    if key and key.models and parsed.body:
        adapters = parsed.body.get("lora_path") or []
        for name in parsed.request.model, *(adapters if isinstance(adapters, list) else [adapters]):
            if name is not None and not may_use(key, str(name)):
                raise forbidden(key)


def forbidden(key: ApiKey) -> ApiError:
    return ApiError(403, "model_not_allowed", f"This key may use only these models: {', '.join(key.models)}.")


class OverQuota(ApiError):
    def __init__(self, key: ApiKey, wait_s: float) -> None:
        super().__init__(429, "key_tokens", f"This key may use {key.tokens_per_minute:,} tokens a minute.")
        self.wait_s = wait_s


@dataclass(slots=True)
class _Bucket:
    used: float = 0.0
    as_of: float = 0.0

    def drain(self, per_minute: int, now: float) -> None:
        self.used, self.as_of = max(0.0, self.used - (now - self.as_of) * per_minute / 60), now


class TokenQuotas:
    """A bucket for each key's name, which holds a minute's tokens. A reply's length is known only afterwards."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._buckets: dict[str, _Bucket] = {}

    def take(self, key: ApiKey | None, tokens: int) -> int:
        """Returns what it has charged. A prompt of over a minute's tokens passes when the bucket is full."""
        if not (key and (most := key.tokens_per_minute)):
            return 0
        bucket = self._buckets.setdefault(key.name, _Bucket())
        bucket.drain(most, self._clock.now())
        if (excess := bucket.used + min(max(1, tokens), most) - most) > 0:
            raise OverQuota(key, 60 * excess / most)
        bucket.used += tokens
        return tokens

    def settle(self, key: ApiKey | None, charged: int, used: int) -> None:
        if key and key.tokens_per_minute and (bucket := self._buckets.get(key.name)):
            bucket.drain(key.tokens_per_minute, self._clock.now())
            bucket.used = max(0.0, bucket.used + used - charged)
