-- A business table with three indexes, shaped after Fatov's payment_document.
CREATE TABLE payments (
    id int8 PRIMARY KEY, account_id int8, amount numeric(14, 2), expense bool, cur varchar(3),
    order_date date, order_number varchar(20), payment_purpose text,
    prop_10 varchar(10), prop_15 varchar(15), prop_20 varchar(20)
);
CREATE INDEX ON payments (account_id);
CREATE INDEX ON payments (order_date);
-- rows
SELECT n,
    1000000 + (5000 * random())::int4,
    round((-900 * ln(1 - random()))::numeric, 2),
    random() < 0.5,
    ('{RUB,USD,EUR}'::text[])[1 + (2 * random())::int4],
    '2025-01-01'::date + (365 * random())::int4,
    (n + 100000)::text,
    format('Payment for invoice %s, VAT included', (99999 * random())::int4),
    substr(md5('a' || n), 1, 10),
    CASE n % 3 WHEN 0 THEN substr(md5('b' || n), 1, 15) END,
    format('branch %s', n % 40)
FROM generate_series(1, :rows) AS n
