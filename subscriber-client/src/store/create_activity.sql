-- What the running client has last seen of its own progress, for pgmi status.
CREATE UNLOGGED TABLE pgmi.activity (
    slot text PRIMARY KEY,
    pid int NOT NULL,             -- the backend that holds the subscription's lock
    reported_at timestamptz NOT NULL,
    report jsonb NOT NULL
);
