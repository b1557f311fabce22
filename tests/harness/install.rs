//! A PostgreSQL installation, and a private view of it that has the plugin.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Cargo's build directory, found from the running test or benchmark.
pub fn target_dir() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    let profile = program.ancestors().find(|dir| dir.join(".fingerprint").is_dir());
    profile.and_then(Path::parent).unwrap_or(Path::new("target")).to_owned()
}

#[derive(Clone)]
pub struct Install {
    pub version: String,
    pub major: u32,
    pub bin_dir: PathBuf,
    lib_dir: PathBuf,
    share_dir: PathBuf,
}

impl Install {
    /// The one that `PG_CONFIG` names.
    pub fn for_source() -> Result<Self> {
        Self::from_pg_config(&std::env::var("PG_CONFIG").unwrap_or("pg_config".into()))
    }

    /// The one that `TARGET_PG_CONFIG` names, or else the source's.
    pub fn for_target() -> Result<Self> {
        std::env::var("TARGET_PG_CONFIG")
            .map_or_else(|_| Self::for_source(), |path| Self::from_pg_config(&path))
    }

    /// The one that `CITUS_PG_CONFIG` names, which has that extension.
    pub fn with_citus() -> Result<Option<Self>> {
        std::env::var("CITUS_PG_CONFIG")
            .ok()
            .filter(|path| !path.is_empty())
            .map(|path| Self::from_pg_config(&path))
            .transpose()
    }

    pub fn from_pg_config(pg_config: &str) -> Result<Self> {
        let output = Command::new(pg_config)
            .args(["--version", "--bindir", "--pkglibdir", "--sharedir"])
            .output();
        let output =
            String::from_utf8(output.with_context(|| format!("cannot run {pg_config}"))?.stdout)?;
        let [version, bin_dir, lib_dir, share_dir] = output.lines().collect::<Vec<_>>()[..] else {
            anyhow::bail!("{pg_config} is not a pg_config");
        };
        let major =
            version.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok());
        Ok(Self {
            version: version.split(' ').take(2).collect::<Vec<_>>().join(" "),
            major: major.context("pg_config gave no version")?,
            bin_dir: bin_dir.into(),
            lib_dir: lib_dir.into(),
            share_dir: share_dir.into(),
        })
    }

    /// Whether `pgmi_output` can be built for this version.
    pub fn has_plugin(&self) -> bool {
        (14..=18).contains(&self.major)
    }

    pub fn has_extension(&self, name: &str) -> bool {
        self.share_dir.join(format!("extension/{name}.control")).exists()
    }

    /// Current minor releases load only the plugins that this setting lists; older ones refuse it.
    pub(crate) fn has_plugin_allow_list(&self) -> bool {
        let sample = fs::read_to_string(self.share_dir.join("postgresql.conf.sample"));
        sample.is_ok_and(|sample| sample.contains("output_plugin_libraries"))
    }

    /// Mirrors the installation under `root`, and returns its `postgres` and its libraries. The
    /// server finds its files relative to itself, so the plugin is added without write access to
    /// the original.
    pub(crate) fn mirror(&self, root: &Path, with_plugin: bool) -> Result<(PathBuf, PathBuf)> {
        let inside = |dir: &Path| root.join(dir.strip_prefix("/").unwrap_or(dir));
        let (bin_dir, lib_dir) = (inside(&self.bin_dir), inside(&self.lib_dir));
        fs::create_dir_all(&bin_dir)?;
        // By another process: a file that this one has open for writing cannot be run.
        let programs = ["postgres", "pg_config"].map(|name| self.bin_dir.join(name));
        ensure!(Command::new("cp").args(programs).arg(&bin_dir).status()?.success(), "cp failed");
        let is_ours = |name: &std::ffi::OsStr| name.to_string_lossy().starts_with("pgmi_output");
        let system_libraries = self.bin_dir.with_file_name("lib");
        for dir in
            [&self.share_dir.join("extension"), &self.share_dir, &self.lib_dir, &system_libraries]
        {
            fs::create_dir_all(inside(dir))?;
            for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                let link = inside(dir).join(entry.file_name());
                if !is_ours(&entry.file_name()) && link.symlink_metadata().is_err() {
                    symlink(entry.path(), link)?;
                }
            }
        }
        if with_plugin && self.has_plugin() {
            let plugin = target_dir().join(format!("plugin/{}/pgmi_output.so", self.major));
            ensure!(plugin.exists(), "{} is missing; the make targets build it", plugin.display());
            fs::copy(plugin, lib_dir.join("pgmi_output.so"))?;
            // conda's builds cannot be moved and keep their own directory, which their user owns.
            let share_dir =
                Command::new(bin_dir.join("pg_config")).arg("--sharedir").output()?.stdout;
            add_extension(&Path::new(str::from_utf8(&share_dir)?.trim()).join("extension"))?;
        }
        Ok((bin_dir.join("postgres"), lib_dir))
    }
}

fn add_extension(dir: &Path) -> Result<()> {
    for (name, text) in [
        ("pgmi_output--0.1.0.sql", include_str!("../../sql/pgmi_output--0.1.0.sql")),
        ("pgmi_output--0.1.0--0.2.0.sql", include_str!("../../sql/pgmi_output--0.1.0--0.2.0.sql")),
        ("pgmi_output--0.2.0--0.3.0.sql", include_str!("../../sql/pgmi_output--0.2.0--0.3.0.sql")),
        ("pgmi_output.control", include_str!("../../pgmi_output.control")),
    ] {
        let path = dir.join(name);
        if fs::read_to_string(&path).ok().as_deref() != Some(text) {
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}
