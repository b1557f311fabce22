//! What the target has to do so that a replayed statement has the source's outcome.
//!
//! A target may differ on purpose, so only what the statement is about counts. That is what it has changed on the target,
//! what its transaction has written on the source, and all parts of an object that is new.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::fact::Fact;

/// A statement, as far as its corrections depend on it.
#[derive(Default)]
pub struct Statement<'a> {
    /// It has created all its objects on the source.
    pub creates_objects: bool,
    /// False if an earlier statement of its transaction was skipped, whose work the source has and the target must not get.
    pub trusts_recent: bool,
    /// For a GRANT or a REVOKE: which of the two it is, and its words as names print.
    pub grant: Option<(GrantVerb, &'a BTreeSet<String>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GrantVerb {
    Grant,
    Revoke,
}

#[derive(Debug, PartialEq)]
pub struct Correction {
    pub key: String,
    /// What is wrong, in words.
    pub what: String,
    /// `None` if pgmi cannot correct it, or may not.
    pub statements: Option<String>,
}

/// Facts by their keys.
struct Reading<'a>(FxHashMap<String, &'a Fact>);

impl<'a> Reading<'a> {
    fn of(facts: &'a [Fact]) -> Self {
        Self(facts.iter().map(|fact| (fact.key(), fact)).collect())
    }

    fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    fn definition(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(|fact| fact.definition.as_str())
    }
}

/// Gives each privilege a fact of its own, since a statement may be about one of a role's privileges and not another.
pub fn by_privilege(facts: Vec<Fact>) -> Vec<Fact> {
    let split = |fact: Fact| -> Vec<Fact> {
        let Some(rest) = fact
            .drop
            .as_ref()
            .filter(|_| fact.kind == "grants")
            .and_then(|drop| drop.strip_prefix("REVOKE ALL "))
        else {
            return vec![fact];
        };
        let object = rest.strip_suffix(&format!(" FROM {};", grantee(&fact))).unwrap_or(rest);
        let one = |privilege: &str| {
            let bare = privilege.trim_end_matches(['*', 't']);
            let option = if bare == privilege { "" } else { " WITH GRANT OPTION" };
            Fact {
                kind: format!("{bare} privilege"),
                definition: option.to_owned(),
                shape: Some(grantee(&fact).to_owned()),
                create: Some(format!("GRANT {bare} {object} TO {}{option};", grantee(&fact))),
                drop: Some(format!("REVOKE {bare} {object} FROM {};", grantee(&fact))),
                ..fact.clone()
            }
        };
        fact.definition.split(' ').map(one).collect()
    };
    facts.into_iter().flat_map(split).collect()
}

/// The role of a fact about grants.
pub fn grantee(fact: &Fact) -> &str {
    fact.shape.as_deref().unwrap_or_default()
}

impl Statement<'_> {
    fn names(&self, verb: GrantVerb, fact: &Fact) -> bool {
        let Some(privilege) = fact.kind.strip_suffix(" privilege") else { return false };
        self.grant.is_some_and(|(own, words)| {
            let role = if grantee(fact) == "PUBLIC" { "public" } else { grantee(fact) };
            own == verb && words.contains(role) && words.contains(&privilege.to_lowercase())
        })
    }
}

/// The source's facts after the statement, and the target's before it.
pub struct Expectation<'a> {
    statement: Statement<'a>,
    wanted: &'a [Fact],
    on_source: Reading<'a>,
    before: Reading<'a>,
    /// A fact that was made from the source's definition is right, however this server prints it.
    corrected: FxHashSet<String>,
}

impl<'a> Expectation<'a> {
    pub fn new(statement: Statement<'a>, wanted: &'a [Fact], before: &'a [Fact]) -> Self {
        Self {
            statement,
            wanted,
            on_source: Reading::of(wanted),
            before: Reading::of(before),
            corrected: FxHashSet::default(),
        }
    }

    /// The corrections that can run now. Their parts may need more afterwards, so call it until there are none.
    pub fn next_corrections(&mut self, present: &[Fact]) -> Vec<Correction> {
        let now = Reading::of(present);
        let mut corrections = self.of_new_tables(present, &now);
        if corrections.is_empty() {
            corrections = self.of_facts(present, &now);
        }
        for correction in &mut corrections {
            if !self.corrected.insert(correction.key.clone()) {
                correction.statements = None;
            }
        }
        corrections
    }

    /// A new table with other columns than the source's is made again, since nothing else can give them their order.
    fn of_new_tables(&self, present: &[Fact], now: &Reading) -> Vec<Correction> {
        let made_again = |fact: &Fact| {
            let key = fact.key();
            let twin =
                now.0.get(&key).filter(|_| fact.kind == "table" && !self.before.has(&key))?;
            let [wanted, found] = [self.wanted, present].map(|facts| {
                facts
                    .iter()
                    .filter(|own| own.kind == "column" && own.parent.as_ref() == Some(&key))
                    .map(|own| &own.name)
            });
            let statements = twin
                .drop
                .as_ref()
                .zip(fact.create.as_ref())
                .map(|(drop, create)| format!("{drop} {create}"));
            let what = format!("{} has other columns on the target", fact.shown());
            (!wanted.eq(found)).then_some(Correction { key, what, statements })
        };
        self.wanted.iter().filter_map(made_again).collect()
    }

    fn of_facts(&self, present: &[Fact], now: &Reading) -> Vec<Correction> {
        let mut corrections: Vec<Correction> =
            present.iter().rev().filter_map(|fact| self.of_extra(fact)).collect();
        let mut replaced = FxHashSet::default();
        for fact in self.wanted {
            if fact.parent.as_ref().is_some_and(|parent| replaced.contains(parent)) {
                replaced.insert(fact.key());
            } else if let Some(correction) = self.of_wanted(fact, now) {
                replaced.insert(fact.key());
                corrections.push(correction);
            }
        }
        corrections
    }

    /// Whether the target had the object that this is, or is a part of, before the statement.
    fn is_of_old_object(&self, fact: &Fact) -> bool {
        self.before.has(fact.parent.as_ref().unwrap_or(&fact.key()))
    }

    fn of_extra(&self, fact: &Fact) -> Option<Correction> {
        let key = fact.key();
        let counts = !self.before.has(&key) || self.statement.names(GrantVerb::Revoke, fact);
        let is_privilege = fact.kind.ends_with(" privilege");
        let goes_with_parent = fact.parent.as_ref().is_some_and(|parent| {
            !self.on_source.has(parent) && !is_privilege && fact.kind != "comment"
        });
        if self.on_source.has(&key)
            || !counts
            || goes_with_parent
            || fact.is_default && is_privilege
        {
            return None;
        }
        let holds_values = fact.kind == "column" && self.is_of_old_object(fact);
        let statements = Some(fact.drop.clone()?).filter(|drop| !drop.is_empty() && !holds_values);
        Some(Correction { key, what: format!("only the target has {}", fact.shown()), statements })
    }

    /// Whether the statement is about this fact of the source's.
    fn counts(&self, fact: &Fact, now: &Reading) -> bool {
        let key = fact.key();
        if now.definition(&key) != self.before.definition(&key)
            || self.statement.names(GrantVerb::Grant, fact)
        {
            return true;
        }
        match &fact.parent {
            None => self.statement.creates_objects && !self.before.has(&key),
            Some(parent) if self.on_source.has(parent) && !now.has(parent) => false,
            Some(parent) => {
                fact.is_recent && self.statement.trusts_recent
                    || now.has(parent) && !self.before.has(parent)
                    || self.corrected.contains(parent) && fact.kind == "state"
            }
        }
    }

    fn of_wanted(&self, fact: &Fact, now: &Reading) -> Option<Correction> {
        let key = fact.key();
        // Such a trigger or rule gets its state at the cutover, so the target does not show it.
        let is_suspended = fact.kind == "state" && fact.definition != "D";
        let has_new_parent =
            fact.parent.as_ref().is_some_and(|parent| self.corrected.contains(parent));
        let is_failed_index = fact.kind == "index" && fact.is_default;
        if is_suspended && (!has_new_parent || self.corrected.contains(&key))
            || is_failed_index
            || !self.counts(fact, now)
        {
            return None;
        }
        // Only the source knows the values in a column of a table that has rows.
        let holds_values = fact.kind == "column" && self.is_of_old_object(fact);
        let Some(&twin) = now.0.get(&key) else {
            if fact.is_optional() {
                return None;
            }
            let statements = fact.create.clone().filter(|_| !holds_values);
            return Some(Correction {
                key,
                what: format!("the target lacks {}", fact.shown()),
                statements,
            });
        };
        // A foreign key waits for the rows that it refers to.
        let awaits_rows = fact.definition.starts_with("FOREIGN KEY")
            && twin.definition.strip_suffix(" NOT VALID") == Some(&fact.definition);
        if fact.reads_like(twin) || awaits_rows || self.corrected.contains(&key) {
            return None;
        }
        let is_unchanged = self.before.definition(&key) == Some(&twin.definition);
        let would_drop_old_object =
            fact.parent.is_none() && self.is_of_old_object(fact) && !fact.can_alter(twin);
        let statements = match fact.kind.as_str() {
            // It is the target's own, and has the name of the source's.
            "index" | "constraint" | "statistics object" if is_unchanged => None,
            _ if is_unchanged => return None,
            _ if holds_values || would_drop_old_object => None,
            _ => fact.in_place_of(twin),
        };
        Some(Correction {
            key,
            what: format!("the target has another definition of {}", fact.shown()),
            statements,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a kind, a name and a definition. All but the table are its parts, and a star marks one that is recent.
    fn facts(words: &str) -> Vec<Fact> {
        let fact = |word: &str| {
            let [kind, name, definition] =
                word.trim_end_matches('*').split(':').collect::<Vec<_>>()[..]
            else {
                panic!()
            };
            Fact {
                kind: kind.into(),
                name: name.into(),
                parent: (kind != "table").then(|| "table t".into()),
                definition: definition.into(),
                create: Some(format!("+{name}")),
                drop: Some(format!("-{name}")),
                is_recent: word.ends_with('*'),
                ..Fact::default()
            }
        };
        words.split_whitespace().map(fact).collect()
    }

    fn shown(corrections: Vec<Correction>) -> String {
        corrections
            .into_iter()
            .map(|own| own.statements.unwrap_or("stop".into()))
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[test]
    fn only_what_the_statement_is_about_is_corrected() {
        for (source, before, after, expected) in [
            ("table:t: index:i:1*", "table:t:", "table:t: index:i:1", ""),
            ("table:t: index:i:1*", "table:t:", "table:t: index:i:2", "-i +i"),
            ("table:t: index:i:1*", "table:t:", "table:t: index:j:1", "-j, +i"),
            // The target has dropped one index and made another on purpose.
            ("table:t: index:i:1", "table:t: index:own:1", "table:t: index:own:1", ""),
            ("table:t: index:i:1", "table:t: index:i:2", "table:t: index:i:2", ""),
            ("table:t: index:i:1*", "table:t: index:i:2", "table:t: index:i:2", "stop"),
            ("table:t: index:i:1", "table:t: index:i:1", "table:t:", "+i"),
            ("table:t: index:i:1 column:a:int", "", "table:t: column:b:int", "-t +t"),
            ("table:t: index:i:1 column:a:int", "", "table:t: column:a:text", "+i, -a +a"),
            ("table:t: column:a:int", "table:t:", "table:t: column:a:text", "stop"),
            ("table:t:", "table:t:", "table:t: column:a:text", "stop"),
            ("table:t:1", "table:t:2", "table:t:3", "stop"),
            ("table:t: index:i:1*", "", "", ""),
        ] {
            let [source, before, after] = [source, before, after].map(facts);
            let statement = Statement { trusts_recent: true, ..Statement::default() };
            assert_eq!(
                shown(Expectation::new(statement, &source, &before).next_corrections(&after)),
                expected,
                "{source:?}"
            );
        }
    }

    #[test]
    fn a_new_object_is_built_before_its_parts_and_a_correction_is_made_once() {
        let source = facts("table:t: index:i:1 policy:p:1");
        let mut expectation = Expectation::new(
            Statement { creates_objects: true, ..Statement::default() },
            &source,
            &[],
        );
        let mut next = |present: &str| shown(expectation.next_corrections(&facts(present)));
        assert_eq!(next(""), "+t");
        assert_eq!(next("table:t:"), "+i, +p");
        assert_eq!(next("table:t: index:i:printed_otherwise"), "stop");
    }

    #[test]
    fn a_grant_corrects_only_the_privileges_and_roles_that_it_names() {
        let granted = |privileges: &str| {
            by_privilege(vec![Fact {
                kind: "grants".into(),
                name: "on table t to app".into(),
                parent: Some("table t".into()),
                definition: privileges.into(),
                shape: Some("app".into()),
                drop: Some("REVOKE ALL ON TABLE t FROM app;".into()),
                ..Fact::default()
            }])
        };
        for (verb, words, source, target, expected) in [
            (GrantVerb::Grant, "insert app", "INSERT SELECT", "INSERT", ""),
            (
                GrantVerb::Grant,
                "select app",
                "INSERT SELECT*t",
                "INSERT",
                "GRANT SELECT ON TABLE t TO app WITH GRANT OPTION;",
            ),
            (
                GrantVerb::Revoke,
                "select app",
                "INSERT",
                "INSERT SELECT UPDATE",
                "REVOKE SELECT ON TABLE t FROM app;",
            ),
            (GrantVerb::Revoke, "select other", "INSERT", "INSERT SELECT", ""),
        ] {
            let words = words.split(' ').map(str::to_owned).collect();
            let [source, target] = [source, target].map(granted);
            let statement = Statement { grant: Some((verb, &words)), ..Statement::default() };
            assert_eq!(
                shown(Expectation::new(statement, &source, &target).next_corrections(&target)),
                expected
            );
        }
    }
}
