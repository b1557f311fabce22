-- Three integers, in the shape of Bharath Rupireddy's narrow multi-insert test.
CREATE TABLE narrow (a int8, b int8, c int8);
-- rows
SELECT n, (1e6 * random())::int8, n % 1000 FROM generate_series(1, :rows) AS n
