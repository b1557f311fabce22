-- The transaction for which the walsender $1 waits.
SELECT coalesce(
    (SELECT format('prepared transaction %L in database %I', gid, database) FROM pg_prepared_xacts WHERE transaction = transactionid),
    (SELECT concat('process ', pid, ' of role ' || quote_ident(usename), ' in database ' || quote_ident(datname))
     FROM pg_stat_activity WHERE backend_xid = transactionid LIMIT 1),
    concat('transaction ', transactionid))
FROM pg_locks WHERE pid = $1 AND locktype = 'transactionid' AND NOT granted
