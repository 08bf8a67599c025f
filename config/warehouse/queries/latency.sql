-- Latency of the requests that succeeded, by tenant and hour.
SELECT date_trunc('hour', started) AS hour, tenant, count(*) AS succeeded,
    percentile(ttft_ms, 0.5) AS ttft_p50_ms, percentile(ttft_ms, 0.99) AS ttft_p99_ms,
    percentile(tpot_ms, 0.5) AS tpot_p50_ms, percentile(tpot_ms, 0.99) AS tpot_p99_ms
FROM requests
WHERE outcome = 'ok'
GROUP BY hour, tenant
ORDER BY hour, tenant;
