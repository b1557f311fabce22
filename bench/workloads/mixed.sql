-- Types that cost much as text. Two columns hold the same bytes.
CREATE TABLE mixed (i int4, n numeric, v varchar, b bytea, t timestamptz);
-- rows
SELECT n, n + 1, digest, convert_to(digest, 'UTF8'), '2026-01-01 00:00+00'::timestamptz
FROM generate_series(1, :rows) AS n, md5(n::text) AS digest
