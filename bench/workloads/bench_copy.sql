-- The table of Andrei Lepikhov's cross-region benchmark: a key and three incompressible columns.
CREATE TABLE bench_copy (id int8 PRIMARY KEY, val float8, payload text, ts timestamptz);
-- rows
SELECT n, random(), md5(n::text), '2026-01-01 00:00+00'::timestamptz - interval '365 days' * random()
FROM generate_series(1, :rows) AS n
