-- Replicas side by side. One with more requests and most of the queue points to the router,
-- and one with a longer step to its own GPU or flags.
SELECT instance, count(*) AS all_requests, sum(queue_ms) / 1000 AS queued_s, sum(work_ms) / 1000 AS work_s,
    percentile(if(outcome = 'ok', ttft_ms, NULL), 0.99) AS ttft_p99_ms, percentile(step_ms, 0.5) AS median_step_ms
FROM requests
GROUP BY instance
ORDER BY queued_s DESC;
