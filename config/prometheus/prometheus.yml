global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: tokenclock
    # For native histograms, uncomment this on Prometheus 3.8 or later. On 2.40 to 3.7, start it
    # with --enable-feature=native-histograms. The rules and the dashboard work either way.
    # scrape_native_histograms: true
    #
    # --enable-feature=created-timestamp-zero-ingestion lets increase() see a model's first requests.
    # Unless native histograms are on, uncomment this with it, or Prometheus 3.5 drops every histogram.
    # always_scrape_classic_histograms: true
    static_configs:
      # The admin listener. Outside Compose, this is 127.0.0.1:9464.
      - targets: ["tokenclock:9464"]
