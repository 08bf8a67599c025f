-- A fleet's request log in ClickHouse. Only `record` is inserted: one line of the log, as text.
-- It is kept whole, so that `tokenclock report` can read it back and later keys are not lost.
CREATE TABLE IF NOT EXISTS request_log (
    record String CODEC(ZSTD(3)),
    started DateTime64(6, 'UTC') MATERIALIZED parseDateTime64BestEffort(JSONExtractString(record, 'start'), 6, 'UTC'),
    instance LowCardinality(String) MATERIALIZED JSONExtractString(record, 'instance'),
    request_id String MATERIALIZED JSONExtractString(record, 'request_id'),
    engine LowCardinality(String) MATERIALIZED JSONExtractString(record, 'engine'),
    model LowCardinality(String) MATERIALIZED JSONExtractString(record, 'model'),
    tenant LowCardinality(String) MATERIALIZED JSONExtractString(record, 'labels', 'tenant'),
    outcome LowCardinality(String) MATERIALIZED JSONExtractString(record, 'outcome'),
    duration_ms Float64 MATERIALIZED JSONExtractFloat(record, 'duration_ms'),
    -- Of the first sequence. A figure that was withheld for a late read counts at the middle of its bounds, as in a report.
    ttft_ms Nullable(Float64) MATERIALIZED if(JSONExtractString(record, 'sequences', 1, 'withheld', 'ttft') = 'late_read',
        arrayAvg(JSONExtract(record, 'sequences', 1, 'bounds_ms', 'ttft', 'Array(Float64)')),
        JSONExtract(record, 'sequences', 1, 'ttft_ms', 'Nullable(Float64)')),
    tpot_ms Nullable(Float64) MATERIALIZED if(JSONExtractString(record, 'sequences', 1, 'withheld', 'tpot') = 'late_read',
        arrayAvg(JSONExtract(record, 'sequences', 1, 'bounds_ms', 'tpot', 'Array(Float64)')),
        JSONExtract(record, 'sequences', 1, 'tpot_ms', 'Nullable(Float64)')),
    queue_ms Float64 MATERIALIZED JSONExtractFloat(record, 'time_ms', 'queue'),
    work_ms Float64 MATERIALIZED
        JSONExtractFloat(record, 'engine_ms', 'prefill') + JSONExtractFloat(record, 'engine_ms', 'decode'),
    step_ms Nullable(Float64) MATERIALIZED JSONExtract(record, 'engine_costs', 'step_ms', 'Nullable(Float64)')
)
-- Log shippers deliver at least once, so rows with the same key are merged.
ENGINE = ReplacingMergeTree
PARTITION BY toDate(started)
ORDER BY (started, instance, request_id);

-- What the queries read. An instance before the router would count each request a second time, so name yours here.
CREATE OR REPLACE VIEW requests AS
SELECT started, toUnixTimestamp64Micro(started) / 1000 AS start_ms, instance, request_id, engine, model, tenant, outcome,
    duration_ms, ttft_ms, tpot_ms, queue_ms, work_ms, step_ms
FROM request_log FINAL
WHERE instance NOT LIKE 'edge%';

-- By nearest rank, as in `tokenclock report`.
CREATE OR REPLACE FUNCTION percentile AS (figure, share) ->
    if(count(figure) = 0, NULL, arraySort(groupArray(figure))[toUInt64(ceil(share * count(figure)))]);
