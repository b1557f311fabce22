//! Statements that check their own row count, so that a COMMIT can follow them before their replies have come.
//!
//! SQL has no way to raise an error, so these cast a complaint to an integer.

/// The error of a statement that has found other rows than its changes imply has these words.
pub const WRONG_COUNT: &str = "pgmi expected other rows, and counted";

/// A query that fails with the `complaint` unless `rows`, which is an item for FROM, has as many as `expected` says.
pub fn check_count(rows: &str, expected: &str, complaint: &str) -> String {
    format!(
        "SELECT pg_catalog.concat('{complaint} ', pg_catalog.count(*))::int4 FROM {rows} \
         HAVING pg_catalog.count(*) <> {expected}"
    )
}

/// The statement, as the last entry of a WITH clause, followed by the check of its count. It is a query, or a write that
/// returns nothing.
pub fn counted(statement: &str, expected: &str, complaint: &str) -> String {
    let returning = if statement.starts_with("SELECT") { "" } else { " RETURNING 1" };
    format!("counted AS ({statement}{returning}) {}", check_count("counted", expected, complaint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_write_needs_to_return_its_rows() {
        let check = "SELECT pg_catalog.concat('no ', pg_catalog.count(*))::int4 FROM counted HAVING pg_catalog.count(*) <> 2";
        for (statement, entry) in [
            ("SELECT FROM t", "counted AS (SELECT FROM t)"),
            ("DELETE FROM t", "counted AS (DELETE FROM t RETURNING 1)"),
        ] {
            assert_eq!(counted(statement, "2", "no"), format!("{entry} {check}"));
        }
    }
}
