//! Flags and variables as people really type them.

use crate::support::*;

#[test]
fn a_publication_is_found_in_a_loose_list_or_its_near_name_is_offered() {
    let pair =
        Pair::new("CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE TABLE private (n int)");
    pair.source.sql(r#"CREATE PUBLICATION "Sales" FOR TABLE a; CREATE PUBLICATION audit FOR TABLE b; INSERT INTO a VALUES (1)"#);
    let run = |names: &str| {
        Process::spawn(pair.command("run --until now --publication").arg(names)).wait()
    };
    for (names, fix) in [
        ("sales", r#"did you mean --publication '"Sales"'?"#),
        ("adit, Sales", "did you mean --publication audit?"),
        ("audit Sales", r#"did you mean --publication 'audit,"Sales"'?"#),
        ("orders", "give --publication one of those"),
        (" , ", "names no publication"),
    ] {
        assert!(!run(names).failed(&[fix]).mentions("ALL TABLES"));
    }
    run(" AUDIT, Sales,").succeeded();
    assert_eq!(pair.status()["publications"], serde_json::json!(["audit", r#""Sales""#]));
    assert_eq!(pair.target.count("a"), 1);
}

#[test]
fn values_take_any_letter_case_and_an_empty_variable_counts_as_unset() {
    let pair = Pair::new("CREATE TABLE t (n int)");
    pair.publish();
    let mut run = pair.command("run --publication pub --until NOW --compression LZ4 --on-conflict Skip --retry-for 5M --max-rate 10mb");
    run.env("PGMI_PLUGIN", "PgOutput\r")
        .env("PGMI_SLOT", "")
        .env("PGMI_RELAY", "")
        .env("TMPDIR", "")
        .env("PGMI_LOG", "");
    Process::spawn(&mut run).wait().succeeded().says(&["created slot pgmi"]);
    assert_eq!(pair.source.value("SELECT plugin FROM pg_replication_slots"), "pgoutput");
    assert_eq!(
        pair.target
            .value("SELECT settings->>'on_conflict', settings->'max_rate' FROM pgmi.subscription"),
        "skip|10485760"
    );
    pair.pgmi("status --slot PGMI").succeeded();
    Process::spawn(pair.command("status").env("PGMI_SOURCE", ""))
        .wait()
        .exited(2)
        .says(&["--source"]);

    let mut retrying = pair.command("run --publication pub --retry-for 5M");
    Process::spawn(retrying.env("PGMI_TARGET", "host=/nonexistent"))
        .wait_for_log("for up to 5m in all");

    pair.pgmi("drop --slot pgmj")
        .failed(&["there is no slot or subscription pgmj", "the source has pgmi"]);
    pair.pgmi("drop --slot pgmj --source-only").exited(1);
    pair.pgmi("drop --slot pgmj --target-only").exited(1);
    pair.pgmi("drop --slot pgmi").succeeded();
}

#[test]
fn a_bad_connection_string_names_its_parameter_and_shows_no_password() {
    let pair = Pair::new("");
    for (conninfo, words) in [
        (
            "host=/nonexistent password=hush dbnme=shop",
            "unknown parameter dbnme; did you mean dbname?",
        ),
        ("host=/nonexistent password=very hush", "the value of password"),
        ("host=/nonexistent user= password=hush", "the parameter user has no value"),
        ("postgresql://me:hush@%2Fnonexistent/shop?sslmod=require", "unknown parameter sslmod"),
    ] {
        let output = Process::spawn(pair.command("status --source").arg(conninfo)).wait();
        assert!(!output.failed(&["--source", words]).mentions("hush"));
    }
}
