//! pg_dumpall of the two servers, which knows nothing of pgmi.

use std::collections::BTreeMap;

use pgmi_harness::Cluster;

use super::rig::Servers;

/// How often each line stands in each database's part of the dump. The order of rows and of objects is no part of it.
fn dump(server: &Cluster, by: &Cluster, float_digits: &str) -> BTreeMap<(String, String), usize> {
    let output = by
        .tool("pg_dumpall")
        .args(["--encoding=UTF8", float_digits, "--dbname", &server.conninfo("postgres")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let mut lines = BTreeMap::new();
    let mut database = String::new();
    for entry in text.split("\n--\n-- ") {
        if let Some(name) = entry.strip_prefix("Database \"") {
            database = name.split('"').next().unwrap().to_owned();
        }
        // A fence is all that may stay of pgmi's.
        if entry.lines().next().unwrap_or_default().contains("pgmi") {
            continue;
        }
        let is_noise = |line: &&str| {
            line.is_empty()
                || line.contains("default_transaction_read_only")
// Before 15, the sequence of an unlogged table is logged.
|| server.install.major < 15 && line.trim() == "LOGGED"
// That is how a server before 15 makes a database, and template1 is not moved.
|| *line == "ALTER SCHEMA public OWNER TO postgres;" || database == "template1" && line.contains(" ON SCHEMA public ")
                || ["--", "\\", "SET ", "SELECT pg_catalog.set_config"]
                    .iter()
                    .any(|start| line.starts_with(start))
        };
        for line in entry.lines().skip(1).filter(|line| !is_noise(line)) {
            // From 16 on, a membership has options, and these are what it would have had before.
            let line = line.replace(" WITH INHERIT TRUE", "").replace(", INHERIT TRUE", "");
            // Only from 16 on does every membership have a grantor.
            let line = line.replace(" GRANTED BY postgres", "");
            // That is the word before 12.
            let line = line.replace(" EXECUTE PROCEDURE ", " EXECUTE FUNCTION ");
            *lines.entry((database.clone(), line)).or_default() += 1;
        }
    }
    lines
}

impl Servers {
    /// Call it after `pgmi drop`.
    #[track_caller]
    pub fn assert_same_dumps(&self) {
        let newest = self.both().into_iter().max_by_key(|server| server.install.major).unwrap();
        // Only with fewer digits does a server before 12 print floats as later ones do.
        let float_digits =
            format!("--extra-float-digits={}", if self.pair.major() < 12 { 0 } else { 3 });
        let [old, new] = self.both().map(|server| dump(server, newest, &float_digits));
        let only =
            |one: &BTreeMap<(String, String), usize>, other: &BTreeMap<_, _>| -> Vec<String> {
                let lacking = one.iter().filter(|(line, count)| other.get(*line) != Some(*count));
                lacking
                    .take(15)
                    .map(|((database, line), count)| format!("{database}: {count} of {line:.200}"))
                    .collect()
            };
        assert!(
            old.len() > 5 && old == new,
            "on the old server: {:#?}\non the new server: {:#?}",
            only(&old, &new),
            only(&new, &old)
        );
    }
}
