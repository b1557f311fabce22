//! The native subscriptions that write to a server's tables.

/// What follows FROM for the enabled subscriptions that write to a table in this array of OIDs. The view gives their
/// own OIDs, which older servers show in the catalog only to a superuser.
pub fn subscriptions_writing_to(tables: &str) -> String {
    format!(
        "pg_subscription WHERE subenabled AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database()) \
         AND subname IN (SELECT subname FROM pg_stat_subscription JOIN pg_subscription_rel ON srsubid = subid \
         WHERE srrelid IN (SELECT unnest({tables}::oid[])))"
    )
}
