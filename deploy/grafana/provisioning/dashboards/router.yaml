apiVersion: 1
providers:
  - name: prefill-router
    folder: Prefill router
    type: file
    options: {path: /etc/prefill-router/grafana/dashboards}
