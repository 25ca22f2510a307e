"""Keeps the pool in step with the engines' pods. Ready pods join; terminating and unready ones drain."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from yarl import URL

from router.cluster.pods import Pod, PodWatch
from router.cluster.settings import KubernetesSettings
from router.engines.endpoint import Endpoint
from router.proxy.services import Services

ROLES = ("combined", "aggregator")

log = logging.getLogger(__name__)


def start(settings: KubernetesSettings, services: Services) -> None:
    watch = PodWatch(settings, Discovery(settings, services).apply)
    services.metrics.watch("kubernetes_up", "Whether the engines' pods are being watched", lambda: watch.up)
    services.metrics.watch("kubernetes_lists_total", "Times that the pods were listed afresh", lambda: watch.lists)
    services.spawn(watch.run())


class _Engine(NamedTuple):
    """If any of this changes, it is another worker: a new pod at an old address has an empty cache."""

    uid: str
    endpoint: Endpoint
    aggregator: bool


class Discovery:
    def __init__(self, settings: KubernetesSettings, services: Services) -> None:
        self._settings = settings
        self._services = services
        self._joined: dict[_Engine, bool] = {}  # and whether each was last seen serving
        self._unusable: set[str] = set()

    def apply(self, pods: Collection[Pod]) -> None:
        pool = self._services.pool
        self._unusable &= {pod.metadata.uid for pod in pods}
        found = {engine: pod.serving for pod in pods if (engine := self._engine(pod))}
        taken = {engine.endpoint.url for engine, serving in found.items() if serving}
        for engine, was_serving in list(self._joined.items()):
            url, serving = engine.endpoint.url, found.get(engine)
            if serving is None or (not serving and url in taken):
                log.info("%s leaves the fleet", url)
                del self._joined[engine]
                for member in pool.find(url):
                    pool.remove(member)
            elif serving != was_serving:  # only on a change, so that an operator's own drain lasts
                log.info("%s %s", url, "is ready again" if serving else "drains: its pod is terminating or not ready")
                self._joined[engine] = serving
                for member in pool.find(url):
                    member.worker.draining = not serving
        for engine, serving in found.items():
            if serving and engine not in self._joined and not pool.find(engine.endpoint.url):
                log.info("%s joins the fleet (%s)", engine.endpoint.url, ROLES[engine.aggregator])
                self._joined[engine] = True
                pool.add(engine.endpoint, engine.aggregator)
        self._services.dispatcher.poll()

    def _engine(self, pod: Pod) -> _Engine | None:
        settings, metadata = self._settings, pod.metadata
        role, port = (metadata.labels.get(settings.role_label) or ROLES[0]).lower(), pod.port(settings.port)
        if role not in ROLES or not port:
            if metadata.uid not in self._unusable:
                self._unusable.add(metadata.uid)
                need = f"{settings.role_label}=combined or aggregator" if port else f"a port named {settings.port}"
                log.warning("the pod %s is left out: it needs %s", metadata.name, need)
            return None
        if not pod.ip:
            return None
        url = str(URL.build(scheme=settings.scheme, host=pod.ip, port=port))
        return _Engine(metadata.uid, Endpoint(url=url, node=pod.spec.node_name), role == "aggregator")
