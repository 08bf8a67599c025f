-- Shares out all the time in which each engine had a request open. A tenant pays for the prefill and decoding that its
-- requests added. The rest is the fixed cost of steps, which is shared by how long each tenant's requests were running.
WITH timed AS (
    SELECT instance, engine, tenant, work_ms, greatest(duration_ms - queue_ms, 0) AS running_ms, start_ms,
        start_ms + duration_ms AS end_ms,
        max(start_ms + duration_ms) OVER (
            PARTITION BY instance, engine ORDER BY start_ms ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS busy_until_ms
    FROM requests
    WHERE engine != ''
), by_tenant AS (
    SELECT instance, engine, tenant, sum(work_ms) AS work, sum(running_ms) AS running,
        -- Each request adds the part of its time in which no earlier one was open.
        sum(greatest(end_ms - greatest(start_ms, coalesce(busy_until_ms, 0)), 0)) AS opened
    FROM timed
    GROUP BY instance, engine, tenant
), with_totals AS (
    SELECT tenant, work, running, sum(opened) OVER its_engine AS busy, sum(work) OVER its_engine AS all_work,
        sum(running) OVER its_engine AS all_running
    FROM by_tenant
    WINDOW its_engine AS (PARTITION BY instance, engine)
)
SELECT tenant, sum(work) / 1000 AS work_s,
    sum(if(all_work < busy, work + (busy - all_work) * running / nullif(all_running, 0), busy * work / nullif(all_work, 0)))
        / 1000 AS charged_s
FROM with_totals
GROUP BY tenant
ORDER BY charged_s DESC;
