//! What a target of the differential test has of its own, and that none of it was harmed.

use rand::prelude::*;

use crate::support::*;

/// The random traffic leaves the source's rows from this key on alone, unless it truncates their table.
pub const FIRST_RESIDENT: u32 = 900_000_001;
const OWN_KEY: u32 = 1_000_000_000;

/// It keeps its own count of its table's rows, and notes each time that it sees another number of them.
const TRIGGER: &str = "
    CREATE TABLE TBL_seen AS SELECT count(*) AS expected, 0 AS wrong FROM TBL;
    CREATE FUNCTION TBL_look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE TBL_seen SET expected = CASE TG_OP WHEN 'INSERT' THEN expected + 1 WHEN 'DELETE' THEN expected - 1 ELSE 0 END;
        UPDATE TBL_seen SET wrong = wrong + (expected <> (SELECT count(*) FROM TBL))::int;
        RETURN NULL;
    END $$;
    CREATE TRIGGER look AFTER INSERT OR DELETE ON TBL FOR EACH ROW EXECUTE PROCEDURE TBL_look();
    CREATE TRIGGER reset AFTER TRUNCATE ON TBL EXECUTE PROCEDURE TBL_look();
    ALTER TABLE TBL ENABLE REPLICA TRIGGER look, ENABLE REPLICA TRIGGER reset";

#[derive(Default)]
pub struct OwnData {
    with_column: Vec<String>,
    with_rows: Vec<String>,
    with_trigger: Vec<String>,
}

impl OwnData {
    /// `copy` makes the first copy.
    pub fn draw<'a>(
        pair: &Pair,
        tables: impl Iterator<Item = &'a str>,
        random: &mut StdRng,
        copy: impl Fn(),
    ) -> Self {
        let mut own = Self::default();
        for name in tables {
            // Every row filter passes these keys.
            pair.source.sql(&format!(
                "INSERT INTO {name} (id) SELECT {FIRST_RESIDENT} + 3 * generate_series(0, 4)"
            ));
            let is_plain =
                pair.target.count(&format!("pg_class WHERE relname = '{name}' AND relkind = 'r'"))
                    == 1;
            for (list, share) in [
                (&mut own.with_column, 0.4),
                (&mut own.with_rows, 0.4),
                (&mut own.with_trigger, if is_plain && !pair.is_citus() { 0.25 } else { 0.0 }),
            ] {
                list.extend(random.random_bool(share).then(|| name.to_owned()));
            }
        }
        copy();
        for name in &own.with_column {
            pair.target
                .each(&format!("ALTER TABLE {name} ADD own int\nUPDATE {name} SET own = id"));
        }
        for name in &own.with_rows {
            pair.target
                .sql(&format!("INSERT INTO {name} (id) SELECT {OWN_KEY} + generate_series(0, 2)"));
        }
        for name in &own.with_trigger {
            pair.target.sql(&TRIGGER.replace("TBL", name));
        }
        own
    }

    #[track_caller]
    pub fn check_and_remove(&self, pair: &Pair) {
        let residents =
            |name: &str| pair.source.count(&format!("{name} WHERE id >= {FIRST_RESIDENT}"));
        for name in &self.with_trigger {
            assert_eq!(pair.target.value(&format!("SELECT wrong FROM {name}_seen")), "0", "{name}");
        }
        for name in &self.with_column {
            assert_eq!(
                pair.target.count(&format!("{name} WHERE own = id")),
                residents(name),
                "{name}"
            );
        }
        for name in &self.with_rows {
            let kept =
                pair.target.rows(&format!("DELETE FROM {name} WHERE id >= {OWN_KEY} RETURNING id"));
            assert_eq!(kept.len(), if residents(name) > 0 { 3 } else { 0 }, "{name}");
        }
    }
}
