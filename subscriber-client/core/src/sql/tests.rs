use pgmi_wire::{Cell, Identity, Relation};

use super::copy_format::put_text_row;
use super::fixtures::{column, mapping, relation_of, table};
use super::mapping::{RelationMapping, SchemaMismatch};
use super::row_set::CountCheck;
use super::row_statements::{RowStatement, row_statement};
use super::set_statements::{SetWrite, Target};
use super::statements::Statement;
use super::table::{TargetTable, Triggers};

const ID: Cell = Cell::Value(b"1");
/// The new values of `id` and `v`, and then the old key.
const WHOLE: [Cell; 3] = [ID, Cell::Value(b"x"), ID];
const TOASTED: [Cell; 3] = [ID, Cell::Unchanged, ID];

/// The SQL without the qualifications that every statement has, and the cell of each parameter.
fn short(statement: &Statement) -> (String, Vec<usize>) {
    let sql = statement
        .sql
        .replace("OPERATOR(pg_catalog.=)", "=")
        .replace("pg_catalog.", "")
        .replace('"', "");
    (sql, statement.parameters.iter().map(|parameter| parameter.cell).collect())
}

#[test]
fn a_statement_for_a_row_takes_its_new_values_and_is_found_by_its_old_key() {
    let mapping = mapping(table());
    for (kind, row, sql, cells) in [
        (
            RowStatement::Insert,
            WHOLE,
            "INSERT INTO s.t (id, v) OVERRIDING SYSTEM VALUE VALUES ($1, $2)",
            &[0, 1][..],
        ),
        (
            RowStatement::Update,
            WHOLE,
            "UPDATE ONLY s.t t SET id = $2, v = $3 WHERE (t.id)::int4 = ($1)::int4 ",
            &[2, 0, 1],
        ),
        (
            RowStatement::Update,
            TOASTED,
            "UPDATE ONLY s.t t SET id = $2 WHERE (t.id)::int4 = ($1)::int4 ",
            &[2, 0],
        ),
        (
            RowStatement::Delete,
            WHOLE,
            "DELETE FROM ONLY s.t t WHERE (t.id)::int4 = ($1)::int4",
            &[2],
        ),
    ] {
        assert_eq!(
            short(&row_statement(&mapping, kind, &row)),
            (sql.to_owned(), cells.to_vec()),
            "{kind:?}"
        );
    }
}

#[test]
fn names_are_quoted_and_operators_name_their_schema() {
    let mut hostile = table();
    hostile.name.name = "t\"; DROP TABLE u; --".into();
    hostile.columns[1].name = "v\" = 1, \"w".into();
    let sql = row_statement(&mapping(hostile), RowStatement::Update, &WHOLE).sql;
    for part in
        [r#""s"."t""; DROP TABLE u; --" t"#, r#""v"" = 1, ""w" = $3"#, "OPERATOR(pg_catalog.=)"]
    {
        assert!(sql.contains(part), "{sql}");
    }
}

#[test]
fn a_generated_column_is_never_assigned_and_a_changed_identity_replaces_the_row() {
    let mut generated = table();
    generated.columns[1].is_generated = true;
    let (sql, cells) = short(&row_statement(&mapping(generated), RowStatement::Insert, &WHOLE));
    assert_eq!(
        (sql.as_str(), cells),
        ("INSERT INTO s.t (id) OVERRIDING SYSTEM VALUE VALUES ($1)", vec![0])
    );

    let mut identity = table();
    identity.columns[0].is_always_identity = true;
    let (sql, _) = short(&row_statement(&mapping(identity), RowStatement::Update, &WHOLE));
    assert!(
        sql.contains("SET v = ")
            && !sql.contains("SET id")
            && sql.contains("gone AS (DELETE FROM ONLY s.t"),
        "{sql}"
    );
}

#[test]
fn a_whole_row_as_the_identity_touches_only_one_of_equal_rows() {
    let mut keyless = table();
    keyless.unique_indexes.clear();
    let mut relation = relation_of(&keyless);
    relation.identity = Identity::Full;
    relation.columns[1].key = true;
    let mapping = RelationMapping::new(relation.into(), keyless.into()).ok().unwrap();
    let (sql, cells) =
        short(&row_statement(&mapping, RowStatement::Delete, &[ID, Cell::Null, ID, Cell::Null]));
    assert!(sql.contains("ctid") && sql.contains("LIMIT 1"), "{sql}");
    assert!(cells.iter().all(|&cell| cell >= 2) && !cells.is_empty(), "{cells:?}");
}

#[test]
fn a_set_leaves_out_the_key_unless_that_changes() {
    let mapping = mapping(table());
    let update = |changes_key| SetWrite::Update { target: Target::Key, changes_key };
    for (write, start) in [
        (
            SetWrite::Insert,
            "INSERT INTO s.t AS t (id, v) OVERRIDING SYSTEM VALUE SELECT unnest($1), unnest($2)",
        ),
        (update(false), "UPDATE ONLY s.t t SET v = s.c2 FROM s WHERE"),
        (update(true), "UPDATE ONLY s.t t SET id = s.c2, v = s.c3 FROM s WHERE"),
        (SetWrite::Delete(Target::Key), "DELETE FROM ONLY s.t t USING s WHERE"),
    ] {
        let (sql, _) = short(&write.statement(&mapping, &WHOLE, None).body);
        assert!(sql.starts_with(start), "{sql}");
    }
}

#[test]
fn a_sets_rows_arrive_as_arrays_or_as_values() {
    let delete = SetWrite::Delete(Target::Key).statement(&mapping(table()), &WHOLE, None);
    let (sql, types) = delete.with_arrays(CountCheck::Any);
    assert!(sql.starts_with("WITH s AS (SELECT pg_catalog.unnest($1) AS c1) DELETE"), "{sql}");
    assert_eq!(types, [1007]);
    let (sql, types) = delete.with_values(2, CountCheck::Any);
    assert!(sql.starts_with("WITH s (n, c1) AS (VALUES (0, $1), (1, $2)) DELETE"), "{sql}");
    assert_eq!(types, [23, 23]);
}

#[test]
fn a_statement_that_checks_its_count_expects_a_row_for_each_change() {
    let mapping = mapping(table());
    let delete = SetWrite::Delete(Target::Key).statement(&mapping, &WHOLE, None);
    for (sql, expected) in [
        (delete.with_arrays(CountCheck::EveryRow).0, "pg_catalog.cardinality($1)"),
        (delete.with_values(7, CountCheck::EveryRow).0, "7"),
        (delete.with_arrays(CountCheck::Exactly(0)).0, "0"),
        (row_statement(&mapping, RowStatement::UpdateOne, &WHOLE).sql, "1"),
        (row_statement(&mapping, RowStatement::DeleteOne, &WHOLE).sql, "1"),
    ] {
        assert!(
            sql.contains(" RETURNING 1) SELECT ")
                && sql.ends_with(&format!("count(*) <> {expected}")),
            "{sql}"
        );
    }
}

#[test]
fn a_relation_is_mapped_only_onto_a_table_that_can_take_its_values() {
    type Change = fn(&mut TargetTable, &mut Relation);
    let cases: [(Change, &str); 6] = [
        (|_, _| {}, "sets"),
        (|table, _| table.columns.push(column(3, "own", "text")), "sets"),
        (|table, _| table.triggers = Some(Triggers::default()), "rows"),
        (|table, _| drop(table.columns.pop()), "a column is missing"),
        (|table, _| table.columns[1] = column(2, "v", "int8"), "needs text"),
        (
            |table, relation| {
                table.columns[1] = column(2, "v", "int8");
                relation.text = true;
            },
            "sets",
        ),
    ];
    for (number, (change, expected)) in cases.into_iter().enumerate() {
        let mut table = table();
        let mut relation = relation_of(&table);
        change(&mut table, &mut relation);
        let found = match RelationMapping::new(relation.into(), table.into()) {
            Ok(mapping) if mapping.rules.is_some() => "sets",
            Ok(_) => "rows",
            Err(SchemaMismatch::MissingColumn) => "a column is missing",
            Err(SchemaMismatch::NeedsText) => "needs text",
        };
        assert_eq!(found, expected, "case {number}");
    }
}

#[test]
fn text_for_copy_escapes_what_would_end_a_value_or_a_row() {
    let mut line = Vec::new();
    put_text_row([Cell::Value(b"a\tb\n\\N"), Cell::Null, Cell::Value(b"")].into_iter(), &mut line);
    assert_eq!(line, b"a\\tb\\n\\\\N\t\\N\t\n");
}
