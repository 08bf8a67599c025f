apiVersion: 1
providers:
  - name: tokenclock
    type: file
    options:
      path: /etc/grafana/dashboards
