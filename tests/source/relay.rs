//! `pgmi relay` and `--relay`. `PGMI_TEST_VIA=relay` runs the other tests through one too.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use pgmi_harness::{Role, free_port};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text)";

fn relayed() -> Pair {
    let pair = Pair::via(Via::Relay, "", TABLE);
    pair.publish();
    pair
}

fn load(pair: &Pair, from: u32, rows: u32) {
    pair.source.sql(&format!("INSERT INTO t SELECT g, 'order ' || g % 100 FROM generate_series({from}, {from} + {rows} - 1) g"));
}

fn with_command(pair: &Pair, relay: &str, arguments: &str) -> Process {
    Process::spawn(pair.command(arguments).args(["--publication", "pub", "--relay", relay]))
}

/// The last descendants of a process: its relays, whether or not a shell stands between.
fn descendants(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<String> = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let last = |child: u32| {
        Some(descendants(child)).filter(|below| !below.is_empty()).unwrap_or(vec![child])
    };
    lists.join(" ").split_whitespace().flat_map(|child| last(child.parse().unwrap())).collect()
}

fn relays_of(client: &Process) -> Vec<u32> {
    descendants(client.pid())
}

fn has_ended(pid: &u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

fn signal_relays(client: &Process, signal: Signal) {
    wait("a relay", || !relays_of(client).is_empty());
    for pid in relays_of(client) {
        let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
    }
}

#[test]
fn the_copy_and_the_stream_are_as_small_as_the_plugins() {
    if !needs_plugin() {
        return;
    }
    let mut pair = Pair::new(TABLE);
    pair.publish();
    load(&pair, 0, 200_000);
    let mut sizes = Vec::new();
    for (at, via) in [Via::Plugin, Via::Relay].into_iter().enumerate() {
        pair.via = via;
        pair.source.sql("DELETE FROM t WHERE id >= 200000; TRUNCATE t");
        pair.source.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 100000) g");
        pair.target.sql("TRUNCATE t");
        let client = pair.start("");
        let copied = client.metric("wire_bytes_total");
        pair.source.sql("INSERT INTO t SELECT -g, md5(g::text) FROM generate_series(1, 100000) g");
        pair.settle();
        sizes.push([copied, client.metric("wire_bytes_total") - copied]);
        pair.assert_equal();
        client.stop();
        pair.pgmi("drop").succeeded();
        assert!(
            sizes[at]
                .iter()
                .zip(sizes[0])
                .all(|(own, plugins)| *own < 1.05 * plugins && *own > 1e6),
            "{sizes:?}"
        );
    }
}

#[test]
fn a_slot_of_the_plugin_can_be_read_through_a_relay_too() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    load(&pair, 0, 1000);
    with_command(&pair, &relay_command(), "run --no-copy --until now").wait().succeeded();
    pair.assert_equal();
}

#[test]
fn a_relay_that_dies_or_stalls_is_started_again_and_no_row_is_lost_or_doubled() {
    let pair = Pair::via(Via::Relay, "", &format!("CREATE TABLE t (id int, v text); {GATE}"));
    pair.publish();
    load(&pair, 0, 300_000);
    pair.target.sql("ALTER TABLE t ADD CHECK (id <> 100000 OR gate())");
    let gate = pair.target.close_gate();
    let mut client = pair.spawn("");
    pair.target.wait_at_gate();
    signal_relays(&client, Signal::KILL);
    drop(gate);
    client.wait_for_log("streaming from");
    pair.settle();
    for (signal, words) in
        [(Signal::KILL, "the relay ended"), (Signal::STOP, "the relay has stalled")]
    {
        load(&pair, 1_000_000, 20_000);
        let relays = relays_of(&client);
        signal_relays(&client, signal);
        load(&pair, 2_000_000, 10);
        pair.settle_or_exit(&mut client);
        client.wait_for_log(words);
        assert!(relays.iter().all(has_ended));
    }
    pair.assert_equal();
    let last = pair.target.value("SELECT applied_lsn FROM pgmi.subscription");
    let relays = relays_of(&client);
    client.stop();
    assert_eq!(
        pair.source.value(&format!(
            "SELECT confirmed_flush_lsn >= '{last}', active FROM pg_replication_slots"
        )),
        "t|f"
    );
    assert!(relays.iter().all(has_ended));
}

#[test]
fn a_relay_ends_with_a_client_that_is_killed_and_acknowledges_nothing_of_its_own() {
    let pair = relayed();
    let mut client = pair.start("--no-copy");
    let _lock = pair.target.open("BEGIN; LOCK t");
    load(&pair, 0, 10);
    let commit = pair.source.value("SELECT pg_current_wal_lsn()");
    client.wait_for_log("waiting on the target");
    drop(client);
    pair.source.wait_for("(SELECT NOT active FROM pg_replication_slots)");
    assert_eq!(
        pair.source
            .value(&format!("SELECT confirmed_flush_lsn < '{commit}' FROM pg_replication_slots")),
        "t"
    );
}

#[test]
fn a_wrong_command_gets_an_error_that_names_the_cause() {
    let pair = relayed();
    let relay = relay_command();
    for (command, words) in [
        ("no-such-pgmi relay".to_owned(), ["before a relay had started", "not found"]),
        (relay.replace(" relay", " no-such-command"), ["before a relay had started", "of version"]),
        (
            format!("echo Welcome to the bastion; {relay}"),
            ["Welcome to the bastion", "start-up files"],
        ),
        ("echo pgmi relay protocol 99 7.0.0; cat".to_owned(), ["is pgmi 7.0.0", "install pgmi"]),
    ] {
        with_command(&pair, &command, "check").wait().failed(&words);
        assert!(!with_command(&pair, &command, "run").wait().failed(&words).mentions("retrying"));
    }
    with_command(&pair, "echo no route to host >&2; exit 255", "run --retry-for 300ms")
        .wait()
        .failed(&["gave up", "no route to host"]);
    pair.pgmi("relay").failed(&["let pgmi start it"]);
    pair.pgmi("check --publication pub").succeeded().says(&["the relay starts"]);
}

#[test]
fn the_password_reaches_the_relay_only_over_its_pipe() {
    const PASSWORD: &str = "correct'horse";
    let mut pair = relayed();
    pair.source.sql(
        "CREATE ROLE mover LOGIN REPLICATION PASSWORD 'correct''horse'; GRANT SELECT ON t TO mover",
    );
    let rules = "host all mover 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n";
    fs::write(pair.source_server.data_dir().join("pg_hba.conf"), rules).unwrap();
    pair.source.sql("SELECT pg_reload_conf()");
    pair.source.use_role("mover");
    load(&pair, 0, 10);
    let mut run = pair.command("run --publication pub");
    run.env("PGPASSWORD", PASSWORD).env("PGMI_LOG", "pgmi=debug");
    let mut client = Process::spawn(
        run.env("PGMI_RELAY", format!("exec env -i PGMI_LOG=pgmi=debug {}", relay_command())),
    );
    client.wait_for_log("streaming from");
    pair.assert_equal();
    let [relay] = relays_of(&client)[..] else { panic!("the stream has one relay") };
    for file in ["cmdline", "environ"] {
        assert!(!fs::read_to_string(format!("/proc/{relay}/{file}")).unwrap().contains("horse"));
    }
    assert!(!client.stop().mentions("horse"));
}

#[test]
fn the_relays_own_source_replaces_the_clients_and_must_be_the_same_database() {
    let mut pair = relayed();
    load(&pair, 0, 100_000);
    let link = Pair::link(&pair.source_server, &mut pair.source);
    let with_source = |conninfo: &str| format!("PGMI_SOURCE='{conninfo}' exec {}", relay_command());
    with_command(&pair, &with_source(&pair.source.conninfo), "run --until now").wait().succeeded();
    pair.assert_equal();
    assert!(link.bytes() < 300_000, "{}", link.bytes());
    let other = start_cluster(Role::Managed, "");
    for arguments in ["check", "run --retry-for 0s"] {
        with_command(&pair, &with_source(&other.conninfo("postgres")), arguments)
            .wait()
            .failed(&["another database"]);
    }
}

#[test]
fn a_relay_runs_behind_a_real_ssh_server() {
    // It only runs by its absolute path.
    let folders = std::env::var_os("PATH").unwrap();
    let Some(sshd) =
        std::env::split_paths(&folders).map(|dir| dir.join("sshd")).find(|path| path.exists())
    else {
        return skip("it needs openssh-server");
    };
    if geteuid().is_root() {
        // sshd has this directory compiled in, and its service would have made it.
        fs::create_dir_all("/run/sshd").unwrap();
    }
    let (dir, port) = (TempDir::new().unwrap(), free_port());
    let path = |name: &str| dir.path().join(name).display().to_string();
    for key in ["host", "user"] {
        Process::spawn(Command::new("ssh-keygen").args([
            "-q",
            "-t",
            "ed25519",
            "-N",
            "",
            "-f",
            &path(key),
        ]))
        .wait()
        .succeeded();
    }
    fs::write(path("banner"), "Authorized use only\n").unwrap();
    fs::write(
        path("known"),
        format!("[127.0.0.1]:{port} {}", fs::read_to_string(path("host.pub")).unwrap()),
    )
    .unwrap();
    let settings = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {}\nAuthorizedKeysFile {}\nBanner {}\n\
         PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM {}\n",
        path("host"),
        path("user.pub"),
        path("banner"),
        if geteuid().is_root() { "yes" } else { "no" }
    );
    fs::write(path("config"), settings).unwrap();
    let _server = Process::spawn(Command::new(sshd).args(["-D", "-e", "-f", &path("config")]));
    wait("sshd", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let ssh = |flags: &str| {
        format!(
            "ssh {flags} -F none -p {port} -i {} -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes -o UserKnownHostsFile={} 127.0.0.1 \"{}\"",
            path("user"),
            path("known"),
            relay_command()
        )
    };

    let pair = relayed();
    load(&pair, 0, 100_000);
    let mut client = with_command(&pair, &ssh(""), "run");
    client.wait_for_log("streaming from");
    load(&pair, 100_000, 50_000);
    signal_relays(&client, Signal::KILL);
    pair.source.sql("UPDATE t SET v = 'changed' WHERE id % 10 = 0");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
    client.stop();
    with_command(&pair, &ssh("-tt"), "check").wait().failed(&["-T, not -t"]);
}
