//! What the make targets do to a machine. The real apt and dpkg work on a package archive and a status file of the test's own.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

const PG_CONFIG: &str = "/usr/lib/postgresql/15/bin/pg_config";
const TOOLS: &str =
    "gcc libc6-dev libpq5 libpq-dev tzdata libclang1-14 libclang-common-14-dev libgmp10";

struct Machine(TempDir);

impl Machine {
    /// It has version 1 of the tools and of a server, but not the server's headers.
    fn new() -> Option<Self> {
        if Command::new("apt-get").arg("--version").output().is_err() {
            skip("it needs apt");
            return None;
        }
        let machine = Self(TempDir::new().unwrap());
        machine.shell("mkdir -p archive etc/apt/apt.conf.d etc/apt/preferences.d var/lib/apt/lists/partial var/cache/apt/archives/partial var/lib/dpkg/updates");
        let root = machine.0.path().display();
        machine.write("apt.conf", &format!("Dir \"{root}\"; Dir::State::status \"{root}/var/lib/dpkg/status\"; Dir::Bin::dpkg \"/bin/false\"; APT::Sandbox::User \"root\";"));
        machine.write("etc/apt/sources.list", &format!("deb [trusted=yes] copy:{root}/archive ./"));
        let installed = TOOLS.split(' ').chain(["postgresql-15", "postgresql-client-15"]);
        let entry = |name| format!("{}Status: install ok installed\n\n", control(name, 1, ""));
        machine.write("var/lib/dpkg/status", &installed.map(entry).collect::<String>());
        Some(machine)
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.0.path().join(file), text).unwrap();
    }

    fn command(&self, program: &str) -> Command {
        let (mut command, root) = (Command::new(program), self.0.path());
        command
            .env("APT_CONFIG", root.join("apt.conf"))
            .env("DPKG_ADMINDIR", root.join("var/lib/dpkg"));
        command.env("PGMI_SERVERS", root.join("private")).env("PG_CONFIG", PG_CONFIG);
        command
    }

    fn shell(&self, script: &str) {
        Process::spawn(self.command("sh").current_dir(self.0.path()).args(["-ec", script]))
            .wait()
            .succeeded();
    }

    /// The package has one file, which is named after it and holds its version.
    fn offer(&self, name: &str, version: u32, depends: &str) {
        self.shell("rm -rf package; mkdir -m 755 package package/DEBIAN");
        self.write("package/DEBIAN/control", &control(name, version, depends));
        self.write(&format!("package/{name}"), &version.to_string());
        self.shell(&format!(
            "deb={name}_{version}.deb; dpkg-deb --build package archive/$deb; cd archive; dpkg-deb --field $deb >>Packages; \
             printf 'Filename: %s\\nSize: %s\\nSHA256: %s\\n\\n' $deb $(stat -c %s $deb) $(sha256sum <$deb | cut -c -64) >>Packages; apt-get update"
        ));
    }

    fn set_up(&self, purpose: &str, script: &str) -> Output {
        let mut command = self.command("bash");
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        Process::spawn(command.args(["scripts/setup.sh", purpose, "sh", "-c", script])).wait()
    }

    fn offer_server(&self, version: u32) {
        self.offer("postgresql-client-15", version, "");
        let client = format!("postgresql-client-15 (= {version})");
        self.offer("postgresql-15", version, &client);
        self.offer("postgresql-server-dev-15", version, &client);
    }
}

fn control(name: &str, version: u32, depends: &str) -> String {
    let depends = if depends.is_empty() { String::new() } else { format!("Depends: {depends}\n") };
    format!(
        "Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: pgmi\nDescription: a test\n{depends}"
    )
}

#[test]
fn missing_headers_are_unpacked_in_the_servers_own_version_or_else_in_the_newest() {
    for (offered, expected) in [(&[1, 2][..], 1), (&[2], 2)] {
        let Some(machine) = Machine::new() else { return };
        offered.iter().for_each(|&version| machine.offer_server(version));
        // This machine's dpkg fails if apt calls it, so nothing was installed.
        let script = format!(
            "test $PG_CONFIG = $PGMI_UNPACKED{PG_CONFIG} && echo headers $(cat $PGMI_UNPACKED/postgresql-server-dev-15)"
        );
        let headers = format!("headers {expected}");
        machine.set_up("build", &script).succeeded().says(&["Unpacking", &headers]);
        assert!(
            !machine.set_up("build", &script).succeeded().says(&[&headers]).mentions("Unpacking")
        );
    }
}

#[test]
fn a_tool_that_needs_an_upgrade_is_left_to_the_user() {
    let Some(machine) = Machine::new() else { return };
    machine.offer_server(1);
    machine.offer("libgmp10", 2, "");
    machine.offer("shellcheck", 1, "libgmp10 (>= 2)");
    let output = machine.set_up("lint", "echo went on");
    let output = output.failed(&[
        "would upgrade or remove libgmp10",
        "apt-get install --no-install-recommends shellcheck",
    ]);
    assert!(!output.mentions("went on"));
}
