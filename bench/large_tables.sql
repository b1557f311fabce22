-- The shapes of the large-tables scenario, in the form of traffic.sql. :n is --rows, and a small share of them changes.

-- shape random_updates
CREATE TABLE accounts (id int PRIMARY KEY, balance int, owner text) WITH (fillfactor = 90);
INSERT INTO accounts SELECT g, 0, repeat(md5(g::text), 4) FROM generate_series(1, :n) g

-- changes
DO $$ BEGIN FOR i IN 1..:n / 100 LOOP
    UPDATE accounts SET balance = balance + 1 WHERE id = 1 + abs(hashint4(i)) % :n;
COMMIT; END LOOP; END $$

-- shape random_inserts
:events

-- changes
DO $$ BEGIN FOR i IN 1..:n / 100 LOOP
    INSERT INTO events VALUES (md5('new' || i)::uuid, abs(hashint4(-i)) % :n, 'click');
COMMIT; END LOOP; END $$

-- shape random_load
:events

-- changes
INSERT INTO events SELECT md5('new' || g)::uuid, abs(hashint4(-g)) % :n, 'click' FROM generate_series(1, :n / 50) g

-- shape partitions_with_text_keys
CREATE TABLE users (region int, name text, email text, visits int) PARTITION BY HASH (region);
DO $$ BEGIN FOR i IN 0..15 LOOP
    EXECUTE format('CREATE TABLE users_%s PARTITION OF users FOR VALUES WITH (MODULUS 16, REMAINDER %1$s)', i);
END LOOP; END $$;
INSERT INTO users SELECT g % 100, md5(g::text), md5(g || '@'), 0 FROM generate_series(1, :n) g;
ALTER TABLE users ADD PRIMARY KEY (name, region); CREATE INDEX ON users (lower(email))

-- changes
DO $$ DECLARE g int; BEGIN FOR i IN 1..:n / 200 LOOP
    g := 1 + abs(hashint4(i)) % :n;
    UPDATE users SET email = md5(i || '@new') WHERE name = md5(g::text) AND region = g % 100;
    g := 1 + abs(hashint4(-i)) % :n;
    DELETE FROM users WHERE name = md5(g::text) AND region = g % 100;
COMMIT; END LOOP; END $$
