//! A replica trigger sees its table as of its own row, however the changes are batched.

use crate::support::*;

#[test]
fn a_row_trigger_sees_no_later_row_in_a_backlog() {
    for (trigger, is_one_transaction) in [
        ("TRIGGER keep AFTER INSERT OR UPDATE OR DELETE ON entry", false),
        ("TRIGGER keep AFTER INSERT OR UPDATE OR DELETE ON entry", true),
        (
            "CONSTRAINT TRIGGER keep AFTER INSERT OR UPDATE OR DELETE ON entry INITIALLY DEFERRED",
            false,
        ),
    ] {
        let pair = Pair::streaming("CREATE TABLE entry (id int PRIMARY KEY, amount int)");
        pair.both(&format!(
            "CREATE TABLE statement (line serial, balance int8);
             CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS
                 'BEGIN INSERT INTO statement (balance) SELECT sum(amount) FROM entry; RETURN NULL; END';
             CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION keep()"
        ));
        pair.target.sql("ALTER TABLE entry ENABLE REPLICA TRIGGER keep");
        let changes: String = [
            "INSERT INTO entry VALUES (N, 10);",
            "UPDATE entry SET amount = N WHERE id = N;",
            "DELETE FROM entry WHERE id = N AND N % 2 = 0;",
        ]
        .iter()
        .flat_map(|change| {
            (1..=100).map(|id| {
                change.replace(" N", &format!(" {id}")).replace("(N", &format!("({id}")) + "\n"
            })
        })
        .collect();
        if is_one_transaction {
            pair.source.sql(&changes)
        } else {
            pair.source.each(&changes)
        }
        pair.catch_up();
        assert_eq!(pair.target.count("statement"), 250);
        pair.assert_equal();
    }
}
