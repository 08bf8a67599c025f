-- The records of one incident, from every instance. Set the times, which are UTC, save the result as JSON,
-- and give that file to `tokenclock report`.
SELECT record
FROM request_log
WHERE started >= '2026-12-31 12:00:00' AND started < '2026-12-31 13:00:00';
