-- The shape of the slow-index scenario, in the form of traffic.sql. An index expression that sleeps stands for work that
-- the target has more cores for than this machine.

-- shape sleeping_index
:orders; ALTER TABLE orders ADD PRIMARY KEY (id); CREATE TABLE history (id int, quantity int)

-- target
CREATE FUNCTION slowly(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_sleep(0.001) WHERE current_setting('session_replication_role') = 'replica';
    RETURN n;
END $$;
CREATE INDEX ON orders (slowly(quantity)); CREATE INDEX ON history (slowly(id))

-- changes
DO $$ BEGIN FOR i IN 1..:n / 25 LOOP
    UPDATE orders SET quantity = quantity + 1 WHERE id = 1 + abs(hashint4(i)) % :n;
    INSERT INTO history VALUES (i, 1);
COMMIT; END LOOP; END $$
