-- The databases that pgmi migrate moves together. Only the database that --target named has the row.
CREATE TABLE pgmi.move (
    slot text PRIMARY KEY,
    outcome text,                 -- NULL while the source is the primary of them all
    settings jsonb NOT NULL
);

-- The large objects that pgmi has written.
CREATE TABLE pgmi.large_object (
    slot text,
    id oid,
    version bigint NOT NULL,      -- a digest that changes with each write on the source; 0 if it is not known
    PRIMARY KEY (slot, id)
);
