"""The sections of the config that say when a worker or a leg has failed, and where to discover workers."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from router.util.paths import ExistingFile

MIN_PROBE_INTERVAL_S = 0.25  # wall time; a sped-up clock does not make probes more frequent than this

PortNumber = Annotated[int, Field(ge=1, le=65535)]
PortName = Annotated[str, Field(pattern=r"^[a-z0-9-]*[a-z][a-z0-9-]*$")]


class FailureSettings(BaseModel, extra="forbid", allow_inf_nan=False):
    """The config's `failures` section."""

    max_attempts: PositiveInt = Field(3, description="Maximum workers that one request is tried on")
    eject_after: PositiveInt = Field(5, description="Failures in a row that eject a worker, if other workers succeed")
    probe_interval_s: PositiveFloat = Field(1, description="Time between probes of a worker's health and metrics")
    probe_timeout_s: PositiveFloat = Field(5, description="Time for a worker to answer a probe or accept a connection")
    heartbeat_s: PositiveFloat = Field(15, description="Time without output after which a stream gets a heartbeat")
    hang_s: PositiveFloat = Field(
        150,
        description="A busy worker is ejected after no progress for this long, plus three times its longest prefill",
    )
    max_silence_s: PositiveFloat = Field(1800, description="Longest wait for a worker to send anything for a request")
    handoff_grace_s: PositiveFloat = Field(
        20, description="A handoff is given up if its prefill takes this long, plus three times its predicted time"
    )
    bar_s: PositiveFloat = Field(
        60, description="How long handoffs stop between two workers whose transfers keep failing"
    )
    shutdown_delay_s: float = Field(0, ge=0, description="Time after SIGTERM in which new requests are still served")
    shutdown_grace_s: float = Field(120, ge=0, description="Time after that for open requests to finish")


class KubernetesSettings(BaseModel, extra="forbid"):
    """The config's `kubernetes` section."""

    selector: str = Field(min_length=1, description="Label selector of the engines' pods, such as `app=vllm`")
    namespace: str | None = Field(None, description="The pods' namespace; by default the router's own")
    port: PortNumber | PortName = Field(8000, description="The engines' port: a number, or a container port's name")
    scheme: Literal["http", "https"] = Field("http", description="`http` or `https`, for that port")
    role_label: str = Field(
        "prefill-router/role", description="A pod with this label set to `aggregator` is an aggregator"
    )
    kubeconfig: ExistingFile | None = Field(
        None, description="A kubeconfig file, only for a router that runs outside the cluster"
    )
