-- A load into a table that already has rows, with a random key and a second random index.
CREATE TABLE events (id uuid, account int, kind text);
INSERT INTO events SELECT md5('old' || g)::uuid, abs(hashint4(g)) % :rows, 'view' FROM generate_series(1, :rows * 10 / 3) g;
ALTER TABLE events ADD PRIMARY KEY (id);
CREATE INDEX ON events (account);
-- rows
SELECT md5('new' || g)::uuid, abs(hashint4(-g)) % :rows, 'click' FROM generate_series(1, :rows) g
