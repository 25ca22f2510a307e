# From the repository's root: docker build -f deploy/Dockerfile -t prefill-router:0.1.0 .
# `--target workbench` keeps `loadgen` as well.
FROM python:3.11.14-slim AS base
RUN install -d -o 10001 -g 10001 /var/lib/prefill-router
ENV PATH=/opt/venv/bin:$PATH ROUTER_HOST=0.0.0.0 MPLCONFIGDIR=/tmp
# It listens on every interface, so it needs API keys. Set this to true to serve without them.
ENV ROUTER_ALLOW_ANONYMOUS=false
# Mount a volume on /var/lib/prefill-router to keep each key's usage.
ENV XDG_STATE_HOME=/var/lib

FROM base AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/venv && pip install --no-cache-dir '.[events,valkey,kubernetes,otel]'

FROM base AS workbench
COPY --from=build /opt/venv /opt/venv
USER 10001:10001
WORKDIR /var/lib/prefill-router
CMD ["loadgen", "--help"]

# Only loadgen uses these, and they are most of the size.
FROM build AS trimmed
RUN pip uninstall -y matplotlib numpy pillow fonttools contourpy kiwisolver setuptools pip && rm /opt/venv/bin/loadgen

FROM base AS router
COPY --from=trimmed /opt/venv /opt/venv
USER 10001:10001
WORKDIR /var/lib/prefill-router
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection(os.getenv('ROUTER_HOST', '127.0.0.1').replace('0.0.0.0', '127.0.0.1'), int(os.getenv('ROUTER_PORT', 8000))); c.request('GET', '/health'); assert c.getresponse().status == 200"]
CMD ["router", "serve"]
