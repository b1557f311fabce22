//! A column of another type on the target takes each value unchanged, or pgmi stops at that value.

use crate::support::*;

/// The source's type, the target's, a value that fits, and one that the target would change.
const NARROWER: [(&str, &str, &str, &str); 9] = [
    ("numeric(12,4)", "numeric(12,2)", "1.2500", "0.0049"),
    ("numeric[]", "numeric(5,1)[]", "{1.5}", "{1.55}"),
    ("timestamp", "date", "2024-03-01 00:00", "2024-03-01 23:59:59"),
    ("timestamp(6)", "timestamp(0)", "2024-12-31 23:59:59", "2024-12-31 23:59:59.9"),
    ("float8", "float4", "0.5", "16777217"),
    ("int8", "float8", "7", "9007199254740993"),
    ("interval", "interval day", "2 days", "2 days 3 hours"),
    ("text", "varchar(3)", "abc", "abc   "),
    ("text", "name", "x", "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"),
];

fn with_types(pair: &mut Pair, name: &str, there: &str, here: &str) {
    (pair.source, pair.target) =
        (Db::create(&pair.source_server, name, ""), pair.create_target(name));
    pair.source.sql(&format!("CREATE TABLE t (id int PRIMARY KEY, v {there})"));
    pair.target.sql(&format!("CREATE TABLE t (id int PRIMARY KEY, v {here})"));
    pair.publish();
}

#[test]
fn a_value_that_a_narrower_column_would_change_is_a_stop_whose_fix_works() {
    let mut pair = Pair::new("");
    for (at, (there, here, fits, changes)) in NARROWER.into_iter().enumerate() {
        for way in ["copy", "insert", "update"] {
            with_types(&mut pair, &format!("{way}{at}"), there, here);
            pair.source.sql(&format!("INSERT INTO t VALUES (1, '{fits}'), (2, NULL)"));
            if way != "copy" {
                pair.run("").succeeded();
            }
            pair.source.sql(&match way {
                "update" => format!("UPDATE t SET v = '{changes}' WHERE id = 2"),
                _ => format!("INSERT INTO t VALUES (3, '{changes}')"),
            });
            let stop = pair.run("").failed(&["would change the value"]);
            assert_eq!(pair.target.count("t WHERE id > 1 AND v IS NOT NULL"), 0, "{here} {way}");
            pair.target.sql(&stop.fixes("target"));
            pair.run("").succeeded();
            assert_eq!(
                pair.target.count(&format!("t WHERE v::text = '{changes}'::{there}::text")),
                1
            );
            pair.pgmi("drop").succeeded();
        }
    }
}

#[test]
fn verify_compares_in_the_wider_type() {
    let mut pair = Pair::new("");
    for (at, (there, here, fits, changes)) in NARROWER.into_iter().enumerate() {
        with_types(&mut pair, &format!("verified{at}"), there, here);
        pair.source.sql(&format!("INSERT INTO t VALUES (1, '{changes}')"));
        pair.target.sql(&format!("INSERT INTO t VALUES (1, '{changes}'::{there}::text::{here})"));
        pair.catch_up();
        pair.pgmi("verify t").failed(&["DIFFERENT"]);
        pair.source.sql(&format!("UPDATE t SET v = '{fits}'"));
        pair.pgmi("verify t").succeeded();
        pair.pgmi("drop").succeeded();
    }
}

#[test]
fn a_value_with_no_time_zone_is_read_in_the_zone_of_the_targets_database() {
    let mut pair = Pair::new("");
    with_types(&mut pair, "zoned", "timestamp", "timestamptz");
    pair.source.sql("ALTER DATABASE zoned SET TimeZone = 'Asia/Tokyo'; INSERT INTO t VALUES (1, '2024-01-15 09:00')");
    pair.target.sql("ALTER DATABASE zoned SET TimeZone = 'America/New_York'");
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO t VALUES (2, '2024-07-15 09:00')");
    pair.run("").succeeded();
    assert_eq!(
        pair.target.rows("SELECT v FROM t ORDER BY id"),
        ["2024-01-15 09:00:00-05", "2024-07-15 09:00:00-04"]
    );
    pair.pgmi("verify").succeeded();
    pair.target.sql("UPDATE t SET v = '2024-01-15 09:00+00' WHERE id = 1");
    pair.pgmi("verify").failed(&["1 different"]);
}

#[test]
fn a_type_of_the_same_name_that_is_narrower_inside_is_refused() {
    let pair = Pair::new("");
    pair.source.sql("CREATE DOMAIN price AS numeric(12,4)");
    pair.target.sql("CREATE DOMAIN price AS numeric(12,2)");
    pair.both("CREATE TABLE t (id int PRIMARY KEY, v price)");
    pair.source.sql("INSERT INTO t VALUES (1, 0.0049)");
    pair.publish();
    pair.pgmi("check --publication pub").failed(&["could change the source's values"]);
    pair.run("").failed(&["could change the source's values"]);
    assert_eq!(pair.target.count("t"), 0);
}
