//! Reaching the servers: retries, credentials, TLS and poolers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use pgmi_harness::{Cluster, free_port};

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n int)";

fn write_private(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn a_wrong_connection_string_exits_at_once_and_never_shows_the_password() {
    let mut pair = Pair::streaming(TABLE);
    let (good, port) = (pair.source.conninfo.clone(), pair.source_server.port);
    for (source, words) in [
        (format!("{good} password=hunter2 dbname=nope"), "\"nope\" does not exist"),
        (format!("{good} password=hunter2 user=nobody"), "\"nobody\" does not exist"),
        (format!("{good} password=my hunter2"), "not a valid connection string"),
        (format!("{good} hots=x"), "unknown parameter hots"),
        (format!("postgresql://postgres:a@hunter2@127.0.0.1:{port}/postgres"), "percent-encoded"),
        (format!("postgresql://postgres:hunter2/a@127.0.0.1:{port}/postgres"), "percent-encoded"),
        (format!("postgresql://postgres:hunter2%zz@127.0.0.1:{port}/postgres"), "percent-encoded"),
        (format!("mysql://postgres:hunter2@127.0.0.1:{port}"), "postgresql://"),
    ] {
        pair.source.for_pgmi = source;
        let output = pair.pgmi("run --publication pub").failed(&[words, "source", "fix:"]);
        assert!(!output.mentions("hunter2") && !output.mentions("retrying"), "{output:?}");
        assert!(!pair.pgmi("run --help").succeeded().mentions("hunter2"));
    }
}

#[test]
fn with_until_a_server_that_stays_down_is_given_up_on() {
    let mut pair = Pair::streaming(TABLE);
    pair.source.for_pgmi = format!("host=127.0.0.1 port={}", free_port());
    pair.run("--retry-for 1s").failed(&[
        "Connection refused",
        "for up to 1s",
        "gave up after 1s",
        "fix:",
    ]);
}

#[test]
fn without_until_servers_that_are_down_at_start_are_waited_for() {
    let mut pair = Pair::streaming(TABLE);
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.source_server.stop().unwrap();
    pair.target_server.stop().unwrap();
    let mut client = pair.spawn("--no-copy");
    client.wait_for_log("cannot connect to the target");
    assert!(client.http("/health").contains("503"));
    pair.target_server.resume().unwrap();
    client.wait_for_log("cannot connect to the source");
    pair.source_server.resume().unwrap();
    pair.target.wait_for("EXISTS (SELECT FROM t)");
    assert!(client.http("/health").contains("200 OK"));
}

/// Has the server demand TLS and SCRAM of `ops@eu`. Its certificate is signed with SHA-384.
fn require_tls(server: &mut Cluster) {
    let openssl = |arguments: &str| {
        Process::spawn(Command::new("openssl").args(arguments.split(' ')).current_dir(server.dir()))
            .wait()
            .succeeded()
    };
    let new = "req -x509 -nodes -days 2 -sha384 -newkey rsa:2048";
    openssl(&format!("{new} -subj /CN=ca -keyout ca.key -out ca.crt"));
    openssl(&format!("{new} -subj /CN=ca -keyout other.key -out other.crt"));
    openssl(&format!(
        "{new} -subj /CN=localhost -CA ca.crt -CAkey ca.key -keyout data/server.key -out data/server.crt"
    ));
    let rules =
        "hostssl all \"ops@eu\" 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n";
    fs::write(server.data_dir().join("pg_hba.conf"), rules).unwrap();
    server.hand_over(&server.data_dir()).unwrap();
    server.configure("ssl = on").unwrap();
    server.stop().unwrap();
    server.resume().unwrap();
}

#[test]
fn tls_scram_and_password_and_service_files_work_as_in_psql() {
    let mut pair = Pair::new("");
    pair.source.sql(&format!("{TABLE}; CREATE ROLE \"ops@eu\" LOGIN REPLICATION PASSWORD 'test:p@/%''x'; GRANT SELECT ON t TO \"ops@eu\""));
    pair.target.sql("CREATE ROLE \"ops@eu\"");
    pair.publish();
    require_tls(&mut pair.source_server);
    let (dir, port) = (pair.source_server.dir().to_owned(), pair.source_server.port);
    let uri = |password: &str, host: &str, ca: &str| {
        format!(
            "postgresql://ops%40eu:{password}@{host}:{port}/postgres?hostaddr=127.0.0.1&sslmode=verify-full&channel_binding=require&sslrootcert={}",
            dir.join(ca).display()
        )
    };
    let password = "test%3Ap%40%2F%25%27x";
    for (source, words) in [
        (uri(password, "localhost", "other.crt"), "certificate verify failed"),
        (uri(password, "elsewhere", "ca.crt"), "does not match host name"),
        (uri("wrong", "localhost", "ca.crt"), "password authentication failed"),
    ] {
        pair.source.for_pgmi = source;
        pair.pgmi("run --publication pub").failed(&[words]);
    }
    pair.source.for_pgmi = uri(password, "localhost", "ca.crt");
    let first = pair.run("--copy-schema").succeeded();

    let (passwords, services) = (dir.join("pgpass"), dir.join("services"));
    write_private(&passwords, "localhost:*:*:ops@eu:test\\:p@/%'x\n");
    let service = "host=localhost\nhostaddr=127.0.0.1\nuser=ops@eu\ndbname=postgres\nsslmode=verify-full\nchannel_binding=require";
    write_private(
        &services,
        &format!("[eu]\nport={port}\n{service}\nsslrootcert={}\n", dir.join("ca.crt").display()),
    );
    pair.source.for_pgmi = "service=eu".into();
    let mut client = Process::spawn(
        pair.command("run --publication pub")
            .env("PGPASSFILE", &passwords)
            .env("PGSERVICEFILE", services),
    );
    client.wait_for_log("streaming from");
    pair.source.wait_for("(SELECT count(*) = 2 FROM pg_stat_activity WHERE usename = 'ops@eu' AND query ~ 'START_REPL|EXECUTE|json')");
    pair.source.sql("ALTER ROLE \"ops@eu\" PASSWORD 'second'");
    write_private(&passwords, "localhost:*:*:ops@eu:second\n");
    pair.source.each("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots\nINSERT INTO t VALUES (1)");
    pair.target.wait_for("EXISTS (SELECT FROM t)");
    for output in [first, client.stop()] {
        assert!(
            !output.mentions("test:p") && !output.mentions("test%3A") && !output.mentions("second"),
            "{output:?}"
        );
    }
}

#[test]
fn a_pooler_on_either_side_is_refused_at_start_and_no_setting_leaks() {
    for side in ["source", "target"] {
        let mut pair = Pair::streaming(TABLE);
        let (server, database) = match side {
            "source" => (&pair.source_server, &mut pair.source),
            _ => (&pair.target_server, &mut pair.target),
        };
        let (_pooler, pooled) =
            start_pooler(server, "pool_mode = transaction\ndefault_pool_size = 1");
        database.for_pgmi = pooled.conninfo.clone();
        pair.run("").failed(&[side, "direct connection"]);
        pair.pgmi("check --publication pub").failed(&[side, "direct connection"]);
        let settings =
            "SELECT current_setting('session_replication_role'), current_setting('search_path')";
        assert_eq!(pooled.value(settings), "origin|\"$user\", public");
    }
}

/// Neon's proxy gives each client a backend of its own, but a process id that is not that backend's.
#[test]
fn a_proxy_like_neons_counts_as_direct_unless_its_host_is_the_poolers() {
    let mut pair = Pair::streaming(TABLE);
    pair.target.sql("ALTER DATABASE postgres SET neon.tenant_id = 'a1'");
    let (_proxy, proxied) = start_pooler(
        &pair.target_server,
        "pool_mode = session\nignore_startup_parameters = replication",
    );
    pair.target.for_pgmi = format!("{} hostaddr=127.0.0.1 host=ep-pooler", proxied.conninfo);
    pair.run("").failed(&["target", "direct connection"]);
    pair.target.for_pgmi = format!("{} hostaddr=127.0.0.1 host=ep", proxied.conninfo);
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.catch_up();
    pair.pgmi("verify").succeeded();
    pair.assert_equal();
}

#[test]
fn a_refusal_is_retried_by_its_sqlstate_and_not_by_the_words_in_a_name() {
    let mut pair = Pair::streaming(TABLE);
    let good = pair.source.conninfo.clone();
    for wrong in
        ["dbname='too many'", "user='the database system is'", "sslmode=require", "sslmode=exceeds"]
    {
        pair.source.for_pgmi = format!("{good} {wrong}");
        assert!(
            !pair.pgmi("run --publication pub").failed(&["fix:"]).mentions("retrying"),
            "{wrong}"
        );
    }
    pair.source.sql("CREATE ROLE limited LOGIN REPLICATION CONNECTION LIMIT 0");
    for passing in ["user=limited".to_owned(), "target_session_attrs=standby".to_owned()] {
        pair.source.for_pgmi = format!("{good} {passing}");
        pair.run("--retry-for 300ms").failed(&["retrying", "gave up"]);
    }
}
