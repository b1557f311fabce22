-- bench_copy with no index, so that the heap is all the work.
CREATE TABLE bench_copy_nopk (id int8, val float8, payload text, ts timestamptz);
-- rows
SELECT n, random(), md5(n::text), '2026-01-01 00:00+00'::timestamptz - interval '365 days' * random()
FROM generate_series(1, :rows) AS n
