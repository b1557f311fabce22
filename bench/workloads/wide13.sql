-- Thirteen integers of different distributions, in the shape of Bharath Rupireddy's wide test.
CREATE TABLE wide13 (
    a int8, b int8, c int8, d int8, e int8, f int8, g int8, h int8, i int8, j int8, k int8, l int8, m int8
);
-- rows
SELECT n,
    n / 50,
    n % 7,
    (1e3 * random())::int8,
    (1e6 * random())::int8,
    (1e9 * random())::int8,
    1700000000000 + 250 * n::int8 + (100 * random())::int8,
    (-40 * ln(1 - random()))::int8,
    0,
    100 * (3 * random())::int8,
    3 * n,
    (random() < 0.02)::int4,
    CASE n % 5 WHEN 0 THEN n END
FROM generate_series(1, :rows) AS n
