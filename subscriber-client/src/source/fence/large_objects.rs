//! Keeping writes off large objects behind a fence.
//!
//! Before 16, a read-only transaction may write to them, and their catalog can have no trigger. So a superuser's fence
//! takes the functions that write from everyone else. REVOKE would reach the target through `--ddl`, and every dump of
//! the old database. The catalog is therefore changed directly, and the change is recorded as the functions' initial state.

use pgmi_core::model::capabilities::Capabilities;

const WRITERS: &str = "SELECT oid FROM pg_catalog.pg_proc WHERE oid < 16384 AND proname IN \
    ('lo_creat', 'lo_create', 'lo_from_bytea', 'lo_put', 'lowrite', 'lo_truncate', 'lo_truncate64', 'lo_unlink')";
const IS_SUPERUSER: &str = "pg_catalog.current_setting('is_superuser')::bool";

/// It leaves a function whose privileges somebody has chosen. It does nothing on early releases of 10 and 11 while they have
/// a publication of all tables, since they then refuse to update or delete in a catalog.
pub(super) fn blocking_writes(server: Capabilities) -> String {
    if server.has_read_only_large_objects {
        return String::new();
    }
    format!(
        "DO $$ BEGIN IF {IS_SUPERUSER} AND EXISTS (SELECT FROM pg_largeobject_metadata) THEN \
             WITH closed AS (UPDATE pg_proc SET proacl = ARRAY[makeaclitem(proowner, proowner, 'EXECUTE', false)] \
                 WHERE oid IN ({WRITERS}) AND proacl IS NULL RETURNING oid, tableoid, proacl) \
             INSERT INTO pg_init_privs SELECT oid, tableoid, 0, 'i', proacl FROM closed; \
         END IF; EXCEPTION WHEN object_not_in_prerequisite_state THEN END $$;"
    )
}

/// It touches no catalog unless `blocking_writes` has.
pub(super) fn allowing_writes() -> String {
    format!(
        "DO $$ BEGIN IF {IS_SUPERUSER} AND EXISTS (SELECT FROM pg_init_privs WHERE classoid = 'pg_proc'::regclass AND objoid IN ({WRITERS})) THEN \
             WITH opened AS (DELETE FROM pg_init_privs WHERE classoid = 'pg_proc'::regclass AND objoid IN ({WRITERS}) RETURNING objoid) \
             UPDATE pg_proc SET proacl = NULL WHERE oid IN (TABLE opened); \
         END IF; END $$;"
    )
}
