//! The shape of the client: which folder may import which, and where each kind of decision lives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A folder imports only from the rows before its own.
const CORE: &[&[&str]] = &[&["model", "bind"], &["tables"], &["sql"], &["plan"]];
const CLIENT: &[&[&str]] = &[
    &["pg"],
    &["telemetry"],
    &["source"],
    &["relay"],
    &["store"],
    &["target"],
    &["schema"],
    &["apply"],
    &["ddl", "copy", "verify", "unstreamed"],
    &["preflight"],
    &["subscription"],
    &["cutover"],
    &["server"],
    &["cli"],
];

/// A crate's files by their module paths, without comments and unit tests.
struct Crate(BTreeMap<Vec<String>, String>);

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => {
            vec![path.to_owned()]
        }
        Err(_) => Vec::new(),
    }
}

fn is_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The paths that start with one of `heads`, with the lists of `use` lines spread out.
fn paths(text: &str, heads: &[&str]) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    for (at, _) in heads
        .iter()
        .flat_map(|head| text.match_indices(head))
        .filter(|(at, _)| !text[..*at].ends_with(|c| is_name(c) || c == ':'))
    {
        let (stem, rest) =
            text[at..].split_at(text[at..].find(|c| !is_name(c) && c != ':').unwrap());
        let leaves = rest
            .strip_prefix('{')
            .filter(|_| stem.ends_with(':'))
            .map_or("", |list| list.split('}').next().unwrap());
        assert!(!leaves.contains('{'), "{stem} has a nested list");
        for leaf in leaves
            .split(',')
            .map(|leaf| leaf.split_whitespace().next().unwrap_or(""))
            .filter(|leaf| leaves.is_empty() || !leaf.is_empty())
        {
            found.push(format!("{stem}{leaf}").split("::").map(str::to_owned).collect());
        }
    }
    found
}

impl Crate {
    fn read(dir: &str) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(dir);
        let mut files = BTreeMap::new();
        for file in sources(&root) {
            let relative = file.strip_prefix(&root).unwrap().with_extension("");
            let mut module: Vec<String> =
                relative.iter().map(|part| part.to_str().unwrap().to_owned()).collect();
            module.pop_if(|last| last == "mod");
            if !["lib", "main", "fuzzing", "tests", "fixtures"]
                .contains(&module.last().unwrap().as_str())
            {
                let text = fs::read_to_string(&file).unwrap();
                let code = text
                    .split("#[cfg(test)]\nmod tests {")
                    .next()
                    .unwrap()
                    .split("#[cfg(test)]\npub(super) mod tests {")
                    .next()
                    .unwrap()
                    .lines();
                files.insert(
                    module,
                    code.filter(|line| !line.trim_start().starts_with("//"))
                        .map(|line| format!("{line}\n"))
                        .collect(),
                );
            }
        }
        assert!(files.len() > 10, "{dir}");
        Self(files)
    }

    /// The file that defines what the path names, also if a `mod.rs` exports it.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Vec<String>> {
        let mut module = if path[0] == "crate" { Vec::new() } else { from.to_vec() };
        for part in path {
            match part.as_str() {
                "crate" | "self" => {}
                "super" => drop(module.pop()),
                _ if self.0.contains_key(&[&module[..], std::slice::from_ref(part)].concat()) => {
                    module.push(part.clone())
                }
                _ => {
                    let exports = self.0.get(&module)?.split("pub use ").skip(1).flat_map(|rest| {
                        paths(rest.split_inclusive(';').next().unwrap(), &["self::"])
                    });
                    let export = exports.into_iter().find(|export| export.last() == Some(part));
                    return export
                        .map_or(Some(module.clone()), |export| self.resolve(&module, &export));
                }
            }
        }
        Some(module)
    }

    fn imports(&self, module: &[String]) -> BTreeSet<Vec<String>> {
        // To export a name is not to use it.
        let statements = self.0[module]
            .split_inclusive(';')
            .filter(|statement| !statement.trim_start().starts_with("pub use"));
        let named = paths(&statements.collect::<String>(), &["crate::", "super::", "self::"]);
        named
            .iter()
            .filter_map(|path| self.resolve(module, path))
            .filter(|other| other != module && !other.is_empty())
            .collect()
    }

    fn assert_ordered(&self, rows: &[&[&str]]) {
        let row = |module: &[String]| {
            rows.iter()
                .position(|row| row.contains(&module[0].as_str()))
                .unwrap_or_else(|| panic!("{} is not listed", module[0]))
        };
        let mut checked = 0;
        for module in self.0.keys() {
            for other in self.imports(module).iter().filter(|other| other[0] != module[0]) {
                assert!(
                    row(other) < row(module),
                    "{} imports {}",
                    module.join("/"),
                    other.join("/")
                );
                checked += 1;
            }
        }
        assert!(checked > rows.len());
    }

    /// The imports from which further imports lead back to where they began.
    fn circles(&self) -> Vec<String> {
        let imports: BTreeMap<_, _> =
            self.0.keys().map(|module| (module, self.imports(module))).collect();
        assert!(imports.values().flatten().count() > imports.len());
        let leads_to = |start: &Vec<String>, end: &Vec<String>| {
            let mut seen = BTreeSet::new();
            let mut next = vec![start];
            while let Some(module) = next.pop() {
                next.extend(imports[module].iter().filter(|other| seen.insert(*other)));
            }
            seen.contains(end)
        };
        let all =
            imports.iter().flat_map(|(from, others)| others.iter().map(move |to| (*from, to)));
        all.filter(|(from, to)| leads_to(to, from))
            .map(|(from, to)| format!("{} imports {}", from.join("/"), to.join("/")))
            .collect()
    }

    fn files_with(&self, words: &[&str]) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, text)| words.iter().any(|word| text.contains(word)))
            .map(|(module, _)| module.join("/"))
            .collect()
    }
}

fn core() -> Crate {
    Crate::read("subscriber-client/core/src")
}

fn client() -> Crate {
    Crate::read("subscriber-client/src")
}

#[test]
fn each_folder_imports_only_from_those_before_it() {
    core().assert_ordered(CORE);
    client().assert_ordered(CLIENT);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles =
        [core(), client(), Crate::read("bench/src")].map(|files| files.circles()).concat();
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_type_that_changes_has_its_methods_in_one_file() {
    for files in [core(), client()] {
        let mut blocks: BTreeMap<&str, Vec<(String, bool)>> = BTreeMap::new();
        for (module, text) in &files.0 {
            for block in
                text.split("\nimpl").skip(1).map(|rest| rest.split("\n}\n").next().unwrap())
            {
                let head = block.split('{').next().unwrap();
                let name = head.split(|c| !is_name(c)).find(|word| word.len() > 1).unwrap();
                if !head.contains(" for ") {
                    blocks
                        .entry(name)
                        .or_default()
                        .push((module.join("/"), block.contains("&mut self")));
                }
            }
        }
        assert!(blocks.len() > 20);
        blocks.retain(|_, blocks| {
            blocks.iter().any(|block| block.1) && blocks.iter().any(|block| block.0 != blocks[0].0)
        });
        assert!(blocks.is_empty(), "{blocks:?}");
    }
}

#[test]
fn only_the_dialect_asks_for_citus_and_only_capabilities_know_a_version() {
    let asking = [core(), client()]
        .map(|files| files.files_with(&["Citus(", "::Citus", "has_citus(", "pg_dist_", "citus_"]))
        .concat();
    assert!(asking.len() > 3 && asking.iter().all(|file| file.contains("dialect")), "{asking:?}");
    let comparing = [core(), client()]
        .map(|files| {
            files.files_with(&[
                "major >",
                "major <",
                "server_version_num",
                "Capabilities::of(",
                "Capabilities::of_release(",
            ])
        })
        .concat();
    assert_eq!(comparing, ["model/capabilities", "pg/connection"]);
}
