-- The shapes of the traffic scenario. Each paragraph is one query.
--
-- A shape's first paragraphs run on both servers. Those that start with "-- target" run on the target
-- alone, and those from "-- changes" on make the backlog. "-- N sessions" runs a paragraph on N other
-- connections, which stay open. :n is --changes, and :session counts those connections from 0.
-- :orders makes the table orders (id, quantity, reference) with :n rows and no index.

-- shape upsert_small
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP
    INSERT INTO orders VALUES (1 + i::int8 * 104729 % (2 * :n), 1, md5('new' || i))
    ON CONFLICT (id) DO UPDATE SET quantity = orders.quantity + 1;
COMMIT; END LOOP; END $$

-- shape upsert_bulk
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); DELETE FROM orders WHERE id % 2 = 0

-- changes
INSERT INTO orders SELECT g, 1, md5('new' || g) FROM generate_series(1, :n) g
ON CONFLICT (id) DO UPDATE SET quantity = orders.quantity + 1

-- shape upsert_two_uniques
:orders; ALTER TABLE orders ADD PRIMARY KEY (id), ADD UNIQUE (reference); DELETE FROM orders WHERE id % 2 = 0

-- changes
INSERT INTO orders SELECT g, 1, md5('new' || g) FROM generate_series(1, :n) g
ON CONFLICT (id) DO UPDATE SET quantity = orders.quantity + 1

-- shape interleaved
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP
    DELETE FROM orders WHERE id = i;
    INSERT INTO orders VALUES (-i, 0, md5('new' || i));
    UPDATE orders SET quantity = 1 WHERE id = -i;
END LOOP; END $$

-- shape queue
CREATE TABLE jobs (id int PRIMARY KEY, is_taken bool, payload text)

-- changes
SET enable_seqscan = off

DO $$ BEGIN FOR i IN 1..:n / 2 LOOP
    INSERT INTO jobs VALUES (i, false, md5(i::text)); COMMIT;
    UPDATE jobs SET is_taken = true WHERE id = i; COMMIT;
    DELETE FROM jobs WHERE id = i - 3; COMMIT;
END LOOP; END $$

-- shape hot_row
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP UPDATE orders SET quantity = i WHERE id = 7; COMMIT; END LOOP; END $$

-- shape hot_row_two_uniques
:orders; ALTER TABLE orders ADD PRIMARY KEY (id), ADD UNIQUE (reference)

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP UPDATE orders SET quantity = i WHERE id = 7; COMMIT; END LOOP; END $$

-- shape hot_row_reinserted
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- changes
DO $$ BEGIN FOR i IN 1..:n / 2 LOOP
    DELETE FROM orders WHERE id = 7; INSERT INTO orders VALUES (7, i, 'again');
COMMIT; END LOOP; END $$

-- shape two_uniques
:orders; ALTER TABLE orders ADD PRIMARY KEY (id), ADD UNIQUE (reference)

-- changes
UPDATE orders SET quantity = quantity + 1

-- shape unique_values_swap
:orders; ALTER TABLE orders ADD PRIMARY KEY (id), ADD UNIQUE (reference)

-- changes
DO $$ BEGIN FOR i IN 1..:n / 3 LOOP
    UPDATE orders SET reference = 'parked' WHERE id = 2 * i;
    UPDATE orders SET reference = md5((2 * i)::text) WHERE id = 2 * i - 1;
    UPDATE orders SET reference = md5((2 * i - 1)::text) WHERE id = 2 * i;
COMMIT; END LOOP; END $$

-- shape uuid_key
:orders; ALTER TABLE orders ALTER id TYPE uuid USING reference::uuid, ADD PRIMARY KEY (id)

-- changes
UPDATE orders SET quantity = 1; DELETE FROM orders WHERE reference > '8'

-- shape composite_key
:orders; ALTER TABLE orders ADD PRIMARY KEY (quantity, id)

-- changes
UPDATE orders SET reference = upper(reference); DELETE FROM orders WHERE reference > '8'

-- shape full_with_key
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); ALTER TABLE orders REPLICA IDENTITY FULL

-- changes
UPDATE orders SET quantity = quantity + 1

-- shape full_with_index
:orders; CREATE INDEX ON orders (id); ALTER TABLE orders REPLICA IDENTITY FULL

-- changes
UPDATE orders SET quantity = quantity + 1 WHERE id < 300 OR id % 400 = 0

-- shape full_with_no_index
:orders; ALTER TABLE orders REPLICA IDENTITY FULL

-- changes
UPDATE orders SET quantity = quantity + 1 WHERE id % 400 = 0

-- shape short_backlog
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- changes
UPDATE orders SET quantity = quantity + 1 WHERE id % 20 = 0

-- shape text_form
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); ALTER TABLE orders ADD note xml DEFAULT '<note/>'

-- changes
UPDATE orders SET quantity = 1; INSERT INTO orders SELECT -id, 2, reference, note FROM orders

-- shape arrays
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); ALTER TABLE orders ADD readings int[];
UPDATE orders SET readings = ARRAY (SELECT 500 + hashint4(id * 31 + g) % 200 FROM generate_series(1, 20) g)

-- changes
UPDATE orders SET quantity = 1; INSERT INTO orders SELECT -id, 2, reference, readings FROM orders

-- shape toasted_json
CREATE TABLE documents (id int PRIMARY KEY, views int, body jsonb)

-- changes
DO $$ BEGIN FOR i IN 1..1 + :n / 400 LOOP
    INSERT INTO documents SELECT i, 0, jsonb_object_agg(g, md5(concat(i, g))) FROM generate_series(1, 2000) g; COMMIT;
    UPDATE documents SET views = 1 WHERE id = i; COMMIT;
    UPDATE documents SET body = body || '{"seen": true}' WHERE id = i; COMMIT;
END LOOP; END $$

-- shape savepoints
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP
    BEGIN
        INSERT INTO orders VALUES (-i, 100 / (i % 10), md5(i::text));
    EXCEPTION WHEN division_by_zero THEN
    END;
END LOOP; END $$

-- shape concurrent_loads
CREATE TABLE events (id int PRIMARY KEY, reference text)

-- changes

-- 40 sessions
BEGIN; INSERT INTO events SELECT g * 80 + :session, md5(g::text) FROM generate_series(1, :n / 10) g

-- 40 sessions
INSERT INTO events SELECT g * 80 + 40 + :session, md5(g::text) FROM generate_series(1, :n / 10) g

-- 4 sessions
ROLLBACK; BEGIN

-- 40 sessions
COMMIT

-- shape long_transaction
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); CREATE TABLE events (id int PRIMARY KEY, reference text)

-- changes

-- 1 sessions
BEGIN; INSERT INTO events SELECT id, reference FROM orders

DO $$ BEGIN FOR i IN 1..:n / 2 LOOP UPDATE orders SET quantity = i WHERE id = 1 + i % 1000; COMMIT; END LOOP; END $$

-- 1 sessions
COMMIT

-- shape order_entry
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); CREATE TABLE shops (id int PRIMARY KEY, takings numeric);
CREATE TABLE sales (shop int, id int, buyer int, is_sent bool, PRIMARY KEY (shop, id), UNIQUE (shop, buyer, id));
CREATE TABLE items (shop int, sale int, place int, price numeric, sent_at timestamptz, PRIMARY KEY (shop, sale, place));
INSERT INTO shops SELECT g, 0 FROM generate_series(0, 9) g

-- changes
SET enable_seqscan = off

DO $$ BEGIN FOR i IN 1..:n / 20 LOOP
    INSERT INTO sales VALUES (i % 10, i, i * 17 % 3000, false);
    FOR k IN 1..10 LOOP
        UPDATE orders SET quantity = quantity - 1 WHERE id = 1 + abs(hashint4(i * 10 + k)) % (:n / 5);
        INSERT INTO items VALUES (i % 10, i, k, k * 2.25, NULL);
    END LOOP; COMMIT;
    UPDATE shops SET takings = takings + 12.5 WHERE id = i % 10; COMMIT;
    UPDATE sales SET is_sent = true WHERE shop = i % 10 AND id = i - 50;
    UPDATE items SET sent_at = now() WHERE shop = i % 10 AND sale = i - 50; COMMIT;
END LOOP; END $$

-- shape trigger_on_one_table
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); CREATE TABLE audit (n int);
CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER pass BEFORE INSERT ON audit FOR EACH ROW EXECUTE FUNCTION pass();
ALTER TABLE audit ENABLE REPLICA TRIGGER pass

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP
    UPDATE orders SET quantity = 1 WHERE id = i;
    INSERT INTO audit SELECT i WHERE i % 500 = 0;
COMMIT; END LOOP; END $$

-- shape few_rows_missing
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- target
DELETE FROM orders WHERE id % 100 = 0

-- changes
DO $$ BEGIN FOR i IN 1..:n LOOP UPDATE orders SET quantity = 1 WHERE id = i; COMMIT; END LOOP; END $$

DELETE FROM orders WHERE id % 100 = 0

-- shape all_rows_missing
:orders; ALTER TABLE orders ADD PRIMARY KEY (id)

-- target
TRUNCATE orders

-- changes
DELETE FROM orders

-- shape many_partitions
CREATE TABLE readings (id int PRIMARY KEY, level int) PARTITION BY RANGE (id)

DO $$ BEGIN FOR i IN 0..:n / 125 LOOP
    EXECUTE format('CREATE TABLE readings_%s PARTITION OF readings FOR VALUES FROM (%s) TO (%s)', i, i * 125, i * 125 + 125);
COMMIT; END LOOP; END $$

INSERT INTO readings SELECT g, 0 FROM generate_series(0, :n) g

-- changes
DO $$ BEGIN FOR i IN 1..:n / 4 LOOP
    EXECUTE format('UPDATE readings SET level = 1 WHERE id = %s', i::int8 * 104729 % :n);
COMMIT; END LOOP; END $$

-- shape many_tables
DO $$ BEGIN FOR i IN 0..:n / 50 LOOP
    EXECUTE format('CREATE TABLE tenant_%s (id int PRIMARY KEY, n int); INSERT INTO tenant_%1$s VALUES (0, 0)', i);
COMMIT; END LOOP; END $$

-- changes
DO $$ BEGIN FOR i IN 1..:n / 2 LOOP
    EXECUTE format('INSERT INTO tenant_%s VALUES (%s, 0); UPDATE tenant_%1$s SET n = n + 1 WHERE id = 0',
        abs(hashint4(i)) % (:n / 50), i);
COMMIT; END LOOP; END $$

-- shape loads_in_turn
DO $$ BEGIN FOR i IN 0..29 LOOP
    EXECUTE format('CREATE TABLE log_%s (id int PRIMARY KEY, level int, line text)', i);
END LOOP; END $$

-- changes
DO $$ BEGIN FOR i IN 0..:n / 200 LOOP
    EXECUTE format('INSERT INTO log_%s SELECT %s + g, g %% 5, ''line '' || g FROM generate_series(1, 600) g', i % 30, i * 600);
COMMIT; END LOOP; END $$
