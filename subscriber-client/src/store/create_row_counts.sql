-- pgmi has put base + net_inserts rows into the table. They commit with the rows.
CREATE TABLE pgmi.row_count (
    slot text,
    target regclass,
    base bigint,                  -- NULL until a copy, a TRUNCATE or a comparison has settled it
    net_inserts bigint NOT NULL,
    PRIMARY KEY (slot, target)
) WITH (fillfactor = 50);
