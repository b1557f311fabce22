//! How many more connections a server would take.

use pgmi_core::model::error::Result;

use super::connection::Connection;

/// By the limits of the server, of the role and of the database.
pub fn free_connections(connection: &mut Connection) -> Result<usize> {
    const QUERY: &str = "SELECT greatest(0, least( \
        current_setting('max_connections')::int4 - current_setting('superuser_reserved_connections')::int4 \
            - coalesce(current_setting('reserved_connections', true)::int4, 0) - count(datid), \
        (SELECT rolconnlimit FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0) \
            - count(*) FILTER (WHERE usename = session_user), \
        (SELECT datconnlimit FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0) \
            - count(*) FILTER (WHERE datname = current_database()))) FROM pg_stat_activity";
    connection.query(QUERY)?.get(0)
}
