//! The statements that give the target's tables the names that the source's have now.

use pgmi_core::model::sql::{TableName, pretty};
use pgmi_core::tables::{Rename, TargetNames};

/// A table whose new name is taken goes through a temporary one, which also undoes a swap.
pub fn statements(renames: &[Rename], names: &TargetNames) -> String {
    let rename =
        |from: &TableName, to: &str| format!("ALTER TABLE {from} RENAME TO {};", pretty(to));
    let mut first = Vec::new();
    let mut then = Vec::new();
    for Rename { table, from, to } in renames {
        let occupant = names.named(to);
        if occupant.is_some_and(|occupant| renames.iter().all(|other| other.table != occupant)) {
            first.push(rename(to, &format!("{:.50}_replaced", to.name)));
        }
        let mut now = from.clone();
        let is_direct = occupant.is_none() && (from.schema == to.schema || from.name == to.name);
        if !is_direct {
            now.name = format!("pgmi_{table}");
            first.push(rename(from, &now.name));
        }
        let steps = if is_direct { &mut first } else { &mut then };
        if now.schema != to.schema {
            let schema = pretty(&to.schema);
            steps.push(format!(
                "CREATE SCHEMA IF NOT EXISTS {schema}; ALTER TABLE {now} SET SCHEMA {schema};"
            ));
            now.schema = to.schema.clone();
        }
        if now.name != to.name {
            steps.push(rename(&now, &to.name));
        }
    }
    [first, then].concat().join(" ")
}

#[cfg(test)]
mod tests {
    use pgmi_core::model::oid::TargetOid;

    use super::*;

    fn name(text: &str) -> TableName {
        let (schema, name) = text.split_once('.').unwrap();
        TableName { schema: schema.into(), name: name.into() }
    }

    #[test]
    fn each_statement_finds_its_new_name_free() {
        // The target has s.a as table 1 and s.b as table 2.
        let cases: [(&[(u32, &str)], &str); 5] = [
            (&[(1, "s.c")], "s.a RENAME TO c"),
            (&[(1, "x.a")], "CREATE SCHEMA IF NOT EXISTS x; s.a SET SCHEMA x"),
            (
                &[(1, "x.c")],
                "s.a RENAME TO pgmi_1; CREATE SCHEMA IF NOT EXISTS x; s.pgmi_1 SET SCHEMA x; x.pgmi_1 RENAME TO c",
            ),
            (
                &[(1, "s.b"), (2, "s.a")],
                "s.a RENAME TO pgmi_1; s.b RENAME TO pgmi_2; s.pgmi_1 RENAME TO b; s.pgmi_2 RENAME TO a",
            ),
            (&[(1, "s.b")], "s.b RENAME TO b_replaced; s.a RENAME TO pgmi_1; s.pgmi_1 RENAME TO b"),
        ];
        let names: TargetNames =
            [(TargetOid(1), name("s.a")), (TargetOid(2), name("s.b"))].into_iter().collect();
        for (wanted, expected) in cases {
            let rename = |&(oid, to): &(u32, &str)| Rename {
                table: TargetOid(oid),
                from: names.name_of(TargetOid(oid)).unwrap().clone(),
                to: name(to),
            };
            let renames: Vec<Rename> = wanted.iter().map(rename).collect();
            assert_eq!(
                statements(&renames, &names).replace("ALTER TABLE ", ""),
                format!("{expected};")
            );
        }
    }
}
