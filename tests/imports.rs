//! The client's folders, and the benchmark's files, import only from those listed before them.

use std::fs;
use std::path::{Path, PathBuf};

const CLIENT: [&str; 12] = [
    "model",
    "pg",
    "telemetry",
    "source",
    "store",
    "target",
    "schema",
    "relay",
    "apply",
    "tablesync",
    "supervisor",
    "cli",
];
const BENCH: [&str; 16] = [
    "interrupt",
    "choices",
    "workload",
    "traffic",
    "options",
    "servers",
    "usage",
    "relay_link",
    "peer",
    "report",
    "charts",
    "meter",
    "scenario",
    "cutover",
    "run",
    "measure",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect();
    }
    path.extension()
        .filter(|extension| *extension == "rs")
        .map(|_| path.to_owned())
        .into_iter()
        .collect()
}

/// The first segment of every path that starts with `crate::`, in `use` lines and elsewhere.
fn imports(text: &str) -> impl Iterator<Item = &str> {
    text.split("crate::")
        .skip(1)
        .map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap())
}

fn assert_ordered(root: &Path, order: &[&str]) {
    let mut checked = 0;
    for file in sources(root) {
        let top = file.strip_prefix(root).unwrap().iter().next().unwrap().to_str().unwrap();
        let module = top.trim_end_matches(".rs");
        if module == "lib" || module == "main" {
            continue;
        }
        let place = order
            .iter()
            .position(|known| *known == module)
            .unwrap_or_else(|| panic!("{module} is not listed"));
        let text = fs::read_to_string(&file).unwrap();
        assert!(!text.contains("super::super"), "{} hides an import", file.display());
        for imported in imports(&text) {
            assert!(
                order[..=place].contains(&imported),
                "{} imports from {imported:?}",
                file.display()
            );
            checked += 1;
        }
    }
    assert!(checked > order.len());
}

#[test]
fn the_clients_levels_are_in_order() {
    assert_ordered(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../subscriber-client/src"),
        &CLIENT,
    );
}

#[test]
fn the_benchmarks_files_form_no_circle() {
    assert_ordered(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../bench/src"), &BENCH);
}
