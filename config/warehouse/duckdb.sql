-- A fleet's request log in DuckDB, with the columns that clickhouse.sql has. First say where the files are:
--   SET VARIABLE logs = 'logs/*.jsonl.gz';
CREATE OR REPLACE TABLE request_log AS
SELECT DISTINCT json::VARCHAR AS record, (json ->> 'start')::TIMESTAMP AS started
FROM read_ndjson_objects(getvariable('logs'), ignore_errors = true)
WHERE (json ->> 'v') = '1';

-- What the queries read. An instance before the router would count each request a second time, so name yours here.
CREATE OR REPLACE TABLE requests AS
SELECT started, epoch_us(started) / 1000 AS start_ms,
    coalesce(record ->> 'instance', '') AS instance,
    coalesce(record ->> 'request_id', '') AS request_id,
    coalesce(record ->> 'engine', '') AS engine,
    coalesce(record ->> 'model', '') AS model,
    coalesce(record ->> '$.labels.tenant', '') AS tenant,
    record ->> 'outcome' AS outcome,
    coalesce((record ->> 'duration_ms')::DOUBLE, 0) AS duration_ms,
    -- Of the first sequence. A figure that was withheld for a late read counts at the middle of its bounds, as in a report.
    if((record ->> '$.sequences[0].withheld.ttft') = 'late_read', list_avg((record -> '$.sequences[0].bounds_ms.ttft')::DOUBLE[]),
        (record ->> '$.sequences[0].ttft_ms')::DOUBLE) AS ttft_ms,
    if((record ->> '$.sequences[0].withheld.tpot') = 'late_read', list_avg((record -> '$.sequences[0].bounds_ms.tpot')::DOUBLE[]),
        (record ->> '$.sequences[0].tpot_ms')::DOUBLE) AS tpot_ms,
    coalesce((record ->> '$.time_ms.queue')::DOUBLE, 0) AS queue_ms,
    coalesce((record ->> '$.engine_ms.prefill')::DOUBLE + (record ->> '$.engine_ms.decode')::DOUBLE, 0) AS work_ms,
    (record ->> '$.engine_costs.step_ms')::DOUBLE AS step_ms
FROM request_log
WHERE instance NOT LIKE 'edge%';

-- By nearest rank, as in `tokenclock report`.
CREATE OR REPLACE MACRO percentile(figure, share) AS quantile_disc(figure, share);
