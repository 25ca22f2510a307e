"""The configuration. Flags override `ROUTER_*` variables, which override the YAML file."""

import difflib
import json
import os
import re
import ssl
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import AfterValidator, AnyHttpUrl, BaseModel, BeforeValidator, Field, IPvAnyNetwork, SecretStr
from pydantic_settings import BaseSettings, InitSettingsSource, NoDecode, SettingsConfigDict, SettingsError

from router.backends import FailureSettings, KubernetesSettings
from router.engines import HANDOFFS, Endpoint
from router.inputs import InputError, Location, read_yaml, suggest_name, validated
from router.profiles import DEFAULT_PROFILE
from router.protocols import SESSION_HEADERS
from router.proxy import ConfiguredKey, Limits, Secret, browser_origin
from router.replication.settings import ValkeySettings
from router.scheduling import POLICIES, ModelSettings, SchedulerSettings
from router.util.hosts import is_loopback
from router.util.paths import ExistingFile, UserPath
from router.util.versions import Version1

T = TypeVar("T")
Settings = TypeVar("Settings", bound=BaseModel)

VARIABLE_PREFIX = "ROUTER_"
_SERVICE_LINK_NAME = re.compile(r"_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)$")
_SERVICE_LINK_ADDRESS = re.compile(r"(tcp|udp|sctp)://")


def _as_list(value: Any) -> Any:
    """Return a list for a variable's text, which holds JSON, or words with commas or spaces between them."""
    if not isinstance(value, str):
        return value or []
    if value.lstrip().startswith("["):
        return json.loads(value)
    return value.replace(",", " ").split()


def _without_brackets(host: Any) -> Any:
    """Return the bare form of an IPv6 address that is written as in a URL. YAML reads `[fd00::1]` as a list."""
    match host:
        case [str(address)] if ":" in address:
            return address
        case str() if found := re.fullmatch(r"\[(.*:.*)\]", host.strip()):
            return found[1]
    return host


Host = Annotated[str, BeforeValidator(_without_brackets)]
Listed = Annotated[list[T], NoDecode, BeforeValidator(_as_list)]
Origin = Annotated[str, AfterValidator(browser_origin)]


def _known_name(name: str, known: Collection[str]) -> str:
    """Return a name as `known` spells it. Capitals, and `_` in place of `-`, are accepted."""
    normalized = name.lower().replace("_", "-")
    if normalized not in known:
        raise ValueError(f"unknown name {name!r}; {suggest_name(name, known)}")
    return normalized


class Tls(BaseModel, extra="forbid"):
    """The certificates for HTTPS, toward clients and toward workers."""

    cert: ExistingFile | None = Field(None, description="Certificate chain (PEM) with which to serve HTTPS")
    key: ExistingFile | None = Field(None, description="The certificate's private key, if it is in a separate file")
    worker_ca: ExistingFile | None = Field(None, description="CA (PEM) to trust for `https://` workers")

    def for_clients(self, context: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
        """Return the context for serving HTTPS, or None for plain HTTP.

        Given the `context` in use, it loads the certificate into that, for the connections that come next.
        """
        if not self.cert and not self.key:
            return None
        context = context or ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert or "", self.key)
        except OSError:
            raise InputError("tls.cert and tls.key must be a PEM certificate and its private key") from None
        return context

    def for_workers(self) -> ssl.SSLContext | None:
        """Return the context that trusts `worker_ca`, or None to trust the system's authorities."""
        if not self.worker_ca:
            return None
        try:
            return ssl.create_default_context(cafile=self.worker_ca)
        except ssl.SSLError:
            raise InputError("tls.worker_ca must be a PEM certificate") from None


class Config(SchedulerSettings, coerce_numbers_to_str=True, protected_namespaces=()):
    """All of a router's settings. It inherits those of the scheduler."""

    version: Version1 = Field(1, description="The version of this format")
    host: Host = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 picks a free one")
    workers: Listed[Endpoint] = Field([], description="The combined workers, which both prefill and decode")
    aggregators: Listed[Endpoint] = Field(
        [], description="Workers set aside for heavy prefills, in the same form as `workers`"
    )
    profile: str = Field(
        DEFAULT_PROFILE, description="The workers' expected speed: the name of a built-in profile, or a file"
    )
    speed: float = Field(
        1, gt=0, description="Speeds up the router's clock. Use it only with `loadgen fleet` at the same speed"
    )
    model_aliases: dict[str, str] = Field(
        {}, description="Maps names that clients ask for, or patterns with `*`, to served models"
    )
    default_model: str | None = Field(None, description="The model for requests that name none, if several are served")
    session_headers: Listed[str] = Field(
        list(SESSION_HEADERS), description="Request headers that name a session, in order of preference"
    )
    api_keys: Listed[ConfiguredKey] = Field(
        [], description="Clients' API keys. If there are any, every request to a worker needs one"
    )
    keys_file: UserPath | None = Field(
        None, description="A file of more keys, managed by `router keys`. If set, every request to a worker needs a key"
    )
    trusted_gateways: Listed[IPvAnyNetwork] = Field(
        [], description="IP ranges (CIDR) whose `x-router-priority` header is trusted"
    )
    trusted_trainers: Listed[IPvAnyNetwork] = Field(
        [], description="IP ranges (CIDR) of RL trainers, which may add and remove workers without a key"
    )
    cors_origins: Listed[Origin] = Field([], description="Origins whose web pages may call the router, or `*` for all")
    worker_api_key: Secret | None = Field(None, description="The engines' `--api-key`")
    admin_key: Secret | None = Field(
        None, description="The key for `/admin`, the status page and all keys' usage. Without it, `/admin` is off"
    )
    metrics_key: Secret | None = Field(
        None, description="The key that lets Prometheus read per-key metrics from `/metrics`"
    )
    allow_anonymous: bool = Field(
        True, description="Whether the router may listen on a non-loopback address without API keys"
    )
    access_log: bool = Field(True, description="Write one JSON line for each request to stdout")
    capture: UserPath | None = Field(None, description="Append live traffic to this file as a trace, without text")
    state_file: UserPath | None = Field(
        None, description="File that keeps sessions' home workers and learned timings across a restart"
    )
    usage_dir: UserPath | None = Field(
        None, description="Folder for API keys' usage totals. Default: beside `state_file`, or under `~/.local/state`"
    )
    otlp_endpoint: AnyHttpUrl | None = Field(
        None, description="Send OpenTelemetry spans to this OTLP/HTTP URL; needs the `otel` extra"
    )
    kv_events: bool = Field(False, description="Follow the engines' KV events; needs the `events` extra")
    kv_events_nudge: bool = Field(
        False, description="Send an idle vLLM tiny requests, since it reports a cache reset only with its next request"
    )
    valkey: ValkeySettings | None = None
    kubernetes: KubernetesSettings | None = None
    tls: Tls = Tls()
    limits: Limits = Limits()
    failures: FailureSettings = FailureSettings()

    @pydantic.field_validator("policy", "handoff")
    @classmethod
    def _check_name(cls, name: str, info: pydantic.ValidationInfo) -> str:
        return _known_name(name, POLICIES if info.field_name == "policy" else HANDOFFS)

    @pydantic.field_validator("models")
    @classmethod
    def _check_model_policies(cls, models: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
        for settings in models.values():
            if settings.policy:
                settings.policy = _known_name(settings.policy, POLICIES)
        return models

    @pydantic.model_validator(mode="after")
    def _check_workers(self) -> Self:
        may_get_workers_later = self.kubernetes or self.admin_key or self.trusted_trainers
        if not (self.workers or may_get_workers_later):
            raise ValueError("no combined worker: give --worker URL, or list `workers` in a --config file")
        counts = Counter(endpoint.id for endpoint in self.workers + self.aggregators)
        for worker_id, count in counts.items():
            if count > 1:
                raise ValueError(f"{worker_id} is listed twice; list it once, in either `workers` or `aggregators`")
        return self

    @pydantic.model_validator(mode="after")
    def _check_keys(self) -> Self:
        secrets = [key.key for key in self.api_keys] + self.operator_keys
        if len(set(secrets)) < len(secrets):
            raise ValueError("api_keys, admin_key and metrics_key must all differ")
        if not self.may_listen_on(self.host):
            raise ValueError(
                f"anyone who can reach {self.host or 'this machine'} could use the router, since it has no api_keys. "
                """Set ROUTER_API_KEYS='[{"name": "team", "key": "A-LONG-SECRET"}]', or list api_keys in the config """
                "file, or set keys_file. To serve with no key, set ROUTER_ALLOW_ANONYMOUS=true"
            )
        return self

    def may_listen_on(self, host: str) -> bool:
        """Return whether `allow_anonymous` lets a router with this config's keys listen on an address."""
        return bool(self.api_keys or self.keys_file or self.allow_anonymous or is_loopback(host))

    @property
    def worker_key(self) -> str | None:
        """`worker_api_key` as plain text."""
        return self.worker_api_key.get_secret_value() if self.worker_api_key else None

    @property
    def operator_keys(self) -> list[SecretStr]:
        """The keys that may read every API key's name and usage."""
        return [key for key in (self.admin_key, self.metrics_key) if key]

    @property
    def usage_folder(self) -> Path | None:
        """Where usage is kept: in `usage_dir`, or else beside the state file, or else among the user's own state.

        There the port tells one router from another, so a router with no fixed port has no folder.
        """
        if self.usage_dir:
            return self.usage_dir
        if self.state_file:
            return self.state_file.parent / f"{self.state_file.stem}.usage"
        user_state = _user_state_folder()
        if self.port and user_state:
            return user_state / "prefill-router" / f"usage-{self.port}"
        return None


class KeySettings(BaseModel, extra="ignore"):
    """The part of the config that `router keys` reads. It needs no workers."""

    api_keys: Listed[ConfiguredKey] = []
    keys_file: UserPath | None = None


def _user_state_folder() -> Path | None:
    """Return the folder in which the XDG convention has programs keep their state, unless the user has no home."""
    if folder := os.environ.get("XDG_STATE_HOME"):
        return Path(folder)
    try:
        return Path.home() / ".local/state"
    except RuntimeError:
        return None


def config_variables() -> dict[str, str]:
    """Return the `ROUTER_*` variables that are meant for the router and are not empty."""
    variables = {}
    for name, value in os.environ.items():
        if not name.upper().startswith(VARIABLE_PREFIX) or not value:
            continue
        names_a_release = name.upper() == "ROUTER_VERSION"  # and not the version of the config's format
        if not names_a_release and not _is_service_link(name.upper(), value):
            variables[name] = value
    return variables


def _is_service_link(name: str, value: str) -> bool:
    """Return whether Kubernetes set this variable for a Service. One named `router` gives `ROUTER_PORT=tcp://…`."""
    if _SERVICE_LINK_NAME.search(name):
        return True
    return name.endswith("_PORT") and bool(_SERVICE_LINK_ADDRESS.match(value))


def misspelt_variables() -> dict[str, str]:
    """Return the `ROUTER_*` variables that nearly name a key, each with its right spelling.

    A variable that is like no key is left out, since it may belong to another program.
    """
    keys = [key.upper() for key in Config.model_fields]
    corrections = {}
    for variable in config_variables():
        key = variable.removeprefix(VARIABLE_PREFIX).partition("__")[0].upper()
        if not variable.startswith(VARIABLE_PREFIX) or key in keys:
            continue
        if close := difflib.get_close_matches(key, keys, n=1, cutoff=0.8):
            corrections[variable] = VARIABLE_PREFIX + close[0]
    return corrections


def load_config(file: Path | None = None, **flags: object) -> Config:
    """Return the config from these flags, the `ROUTER_*` variables and a YAML file. A flag that is None is not given.

    Raises InputError, which names the flag, variable or file that gave a wrong value.
    """
    return _load(Config, file, flags)


def load_key_settings(file: Path | None, **flags: object) -> KeySettings:
    """Return where the keys are, from the same sources as `load_config`."""
    return _load(KeySettings, file, flags)


def _read_config_file(file: Path) -> dict[str, Any]:
    """Return a config file's values.

    Its `keys_file` is taken from the file's own folder, so that `router keys` finds the router's from anywhere.
    """
    values = read_yaml(file)
    keys_file = values.get("keys_file")
    if keys_file and isinstance(keys_file, str) and not keys_file.startswith("~"):
        values["keys_file"] = file.parent / keys_file
    return values


def _load(model: type[Settings], file: Path | None, flags: Mapping[str, object]) -> Settings:
    from_file = _read_config_file(file) if file else {}
    variables = config_variables()
    given_flags: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}

    class LayeredConfig(BaseSettings, model, env_prefix=VARIABLE_PREFIX, env_nested_delimiter="__"):  # type: ignore[misc,valid-type]
        model_config = SettingsConfigDict(extra=model.model_config["extra"])

        @classmethod
        def settings_customise_sources(
            cls, settings_cls: type[BaseSettings], *_: Any, **sources: Any
        ) -> tuple[Any, ...]:
            """Return the sources of values. An earlier one overrides a later one."""
            sources["env_settings"].env_vars = {name.lower(): value for name, value in variables.items()}
            return sources["init_settings"], sources["env_settings"], InitSettingsSource(settings_cls, from_file)

    try:
        with validated(Config, partial(_source_of, file, variables, given_flags)):
            return LayeredConfig(**given_flags)
    except SettingsError as error:
        field = re.search(r'field "(\w+)"', str(error))
        location = (field[1],) if field else ()
        raise InputError(f"{_source_of(None, variables, {}, location)}: this variable must hold JSON") from None


def _source_of(file: Path | None, variables: Collection[str], flags: Mapping[str, object], location: Location) -> str:
    """Return the flag, variables or file that gave the value at `location`. An empty one stands for all keys."""
    if not location:
        is_from_file_alone = file and not variables and not flags
        return str(file) if is_from_file_alone else "config"
    if location[0] in flags:
        key = str(location[0])
        flag = key.removesuffix("s") if key in ("workers", "aggregators") else key
        return "--" + flag.replace("_", "-")

    wrong_path = [str(step).lower() for step in location]
    sources = []
    for name in sorted(variables):
        path = name.upper().removeprefix(VARIABLE_PREFIX).lower().split("__")
        shared_steps = min(len(path), len(wrong_path))  # a variable may set a whole section, or one key of it
        if path[:shared_steps] == wrong_path[:shared_steps]:
            sources.append(name)
    return ", ".join(sources) or str(file or "config")
