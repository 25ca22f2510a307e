"""The config's `valkey` section. Reading it does not need the `valkey` extra."""

from urllib.parse import parse_qs, urlsplit

from pydantic import BaseModel, Field, SecretStr, field_validator

PLAIN_SCHEMES = ("valkey", "redis")
TLS_SCHEMES = ("valkeys", "rediss")
TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class ValkeySettings(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """The Valkey server through which replicas share what they know."""

    url: SecretStr = Field(description="The Valkey or Redis server, such as `valkey://HOST:6379`; `valkeys://` for TLS")
    password: SecretStr | None = Field(None, description="The server's password, if the URL does not hold it")
    prefix: str = Field(
        "router", pattern=r"^[\w.:-]+$", description="Prefix of the router's keys and channels. Give each fleet its own"
    )

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url.get_secret_value()).scheme in TLS_SCHEMES

    @field_validator("url")
    @classmethod
    def _normalize_url(cls, url: SecretStr) -> SecretStr:
        """Accept an address as people type it. No error may quote the address, because it can hold a password."""
        address = url.get_secret_value().strip()
        if "://" not in address:
            address = f"valkey://{address}"
        scheme, _, rest = address.partition("://")
        address = f"{scheme.lower()}://{rest}"
        try:
            parts = urlsplit(address)
            is_usable = parts.scheme in PLAIN_SCHEMES + TLS_SCHEMES and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable:
            raise ValueError("expected an address such as valkey://10.0.0.9:6379")
        allowed_options = TLS_OPTIONS if parts.scheme in TLS_SCHEMES else ()
        if any(option not in allowed_options for option in parse_qs(parts.query)):
            raise ValueError(f"only a valkeys:// address takes options, and only {', '.join(TLS_OPTIONS)}")
        return SecretStr(address)
