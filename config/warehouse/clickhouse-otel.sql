-- Fills `request_log` from the table that the OpenTelemetry Collector's ClickHouse exporter writes.
-- A record is the body of a log, whether it came over OTLP or from a container's standard output.
CREATE OR REPLACE VIEW otel_request_log AS
SELECT Body AS record FROM otel_logs
WHERE startsWith(Body, '{"v":1,"start":') AND isValidJSON(Body);

-- Logs that arrive from now on.
CREATE MATERIALIZED VIEW IF NOT EXISTS otel_to_request_log TO request_log AS
SELECT Body AS record FROM otel_logs
WHERE startsWith(Body, '{"v":1,"start":') AND isValidJSON(Body);

-- Logs that are there already.
INSERT INTO request_log (record) SELECT record FROM otel_request_log;
