//! Compares the target's objects after a statement with the source's, and corrects them from the source's definitions.

use std::collections::BTreeSet;

use pgmi_core::model::captured::CapturedOutcome;
use pgmi_core::model::corrections::{
    Correction, Expectation, GrantVerb, Statement, by_privilege, grantee,
};
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::fact::Fact;
use pgmi_core::model::sql;

use super::command::Command;
use super::excluded;
use super::grants::name_of;
use super::run::Runner;
use crate::pg::Transaction;
use crate::schema::facts::Chosen;

/// What ALL stands for.
const PRIVILEGES: [&str; 10] = [
    "select",
    "insert",
    "update",
    "delete",
    "truncate",
    "references",
    "trigger",
    "execute",
    "usage",
    "create",
];

pub(super) struct OutcomeCheck<'a> {
    runner: &'a Runner<'a>,
    outcome: &'a CapturedOutcome,
    trusts_recent: bool,
    /// The roles whose privileges cannot be the same on both servers.
    owners: Vec<String>,
    wanted: Vec<Fact>,
    before: Vec<Fact>,
}

impl<'a> OutcomeCheck<'a> {
    /// Call it before the statement runs. `None` if the source has recorded no facts.
    pub fn begin(
        runner: &'a Runner,
        trusts_recent: bool,
        exclusions: &Exclusions,
        target: &mut Transaction,
    ) -> Result<Option<Self>> {
        let outcome = &runner.command.facts.outcome;
        let Some(facts) = &outcome.facts else { return Ok(None) };
        // An owner has all privileges without a grant, and under `--no-owner` the two servers have other owners.
        let owners =
            facts.iter().filter(|fact| fact.kind == "owner").map(|fact| fact.definition.clone());
        let owners = owners.chain([target.user()]).filter(|_| runner.options.no_owner).collect();
        let mut check =
            Self { runner, outcome, trusts_recent, owners, wanted: Vec::new(), before: Vec::new() };
        let before = check.read_all(target)?;
        let mut wanted = facts.clone();
        wanted.retain(|fact| !excluded::is_key_to_excluded(fact, exclusions));
        // A GRANT is left out for an object that the target lacks. Each that it has shows by its owner.
        if runner.command.is_grant() {
            let present: BTreeSet<_> = before.iter().map(|fact| &fact.parent).collect();
            wanted.retain(|fact| present.contains(&fact.parent));
        }
        check.wanted = check.counted(wanted);
        check.before = check.counted(before);
        Ok(Some(check))
    }

    fn counted(&self, mut facts: Vec<Fact>) -> Vec<Fact> {
        facts.retain(|fact| {
            // The source drops such a part when its session ends.
            let is_temporary = fact.parent.is_some() && fact.definition.contains("pg_temp");
            let is_of_owner =
                fact.kind == "grants" && self.owners.iter().any(|owner| owner == grantee(fact));
            fact.counts_under(self.runner.options) && !is_temporary && !is_of_owner
        });
        by_privilege(facts)
    }

    fn read(&self, target: &mut Transaction) -> Result<Vec<Fact>> {
        Ok(self.counted(self.read_all(target)?))
    }

    fn read_all(&self, target: &mut Transaction) -> Result<Vec<Fact>> {
        Chosen::named(&self.outcome.objects, target)?.facts(self.outcome.topic.as_deref(), target)
    }

    /// Fails unless the target has the source's outcome, or can be given it.
    pub fn finish(&self, target: &mut Transaction) -> Result<()> {
        let command = self.runner.command;
        if command.kind.renames || command.kind.sets_schema {
            return self.check_names(target);
        }
        let words = self.words();
        let verb = match command.tag.as_str() {
            "GRANT" => Some(GrantVerb::Grant),
            // REVOKE GRANT OPTION FOR leaves the privilege.
            "REVOKE" if !words.contains("option") => Some(GrantVerb::Revoke),
            _ => None,
        };
        let statement = Statement {
            creates_objects: self.outcome.are_new,
            trusts_recent: self.trusts_recent,
            grant: verb.map(|verb| (verb, &words)),
        };
        let mut expectation = Expectation::new(statement, &self.wanted, &self.before);
        loop {
            let corrections = expectation.next_corrections(&self.read(target)?);
            if corrections.is_empty() {
                return Ok(());
            }
            for Correction { what, statements, .. } in corrections {
                let afterwards = format!("afterwards {what}");
                let statements = statements.ok_or_else(|| Error::fatal(afterwards.clone()))?;
                log::debug!("after a replayed {}, {what}, which is corrected", command.tag);
                self.runner.run_definitions(&statements, target).map_err(|error| {
                    error.context(format!("{afterwards}, and correcting that failed"))
                })?;
            }
        }
    }

    /// For a statement that only adds, and cannot run as it was typed. Makes its objects from the source's
    /// definitions, and returns false if that fails too.
    pub fn build_instead(&self, target: &mut Transaction) -> Result<bool> {
        let is_present = |fact: &Fact| {
            self.before.iter().any(|own| own.kind == fact.kind && own.name == fact.name)
        };
        let (objects, parts): (Vec<&Fact>, Vec<&Fact>) =
            self.wanted.iter().partition(|fact| fact.parent.is_none());
        let can_build = if self.outcome.are_new {
            !objects.is_empty() && !objects.into_iter().any(is_present)
        } else {
            let adds_part = parts.into_iter().any(|part| part.is_recent && !is_present(part));
            // The index of such a constraint may be one whose concurrent build had failed, which the target never got.
            let Command { tag, kind, .. } = self.runner.command;
            let only_adds = tag.starts_with("CREATE ") || kind.uses_index && !kind.has_list;
            only_adds && self.trusts_recent && objects.into_iter().all(is_present) && adds_part
        };
        if !can_build {
            return Ok(false);
        }
        let built = target.attempt(|target| self.finish(target))?;
        Ok(built
            .inspect_err(|error| log::debug!("the source's definitions do not help: {error}"))
            .is_ok())
    }

    /// A new name changes every fact of an object, the target's own too, and computes nothing. So it only has to be there.
    fn check_names(&self, target: &mut Transaction) -> Result<()> {
        let present: BTreeSet<String> = self.read(target)?.iter().map(Fact::key).collect();
        match self
            .wanted
            .iter()
            .find(|fact| fact.parent.is_none() && !present.contains(&fact.key()))
        {
            Some(fact) if !self.runner.command.kind.has_if_exists => {
                Err(Error::fatal(format!("afterwards the target lacks {}", fact.shown())))
            }
            _ => Ok(()),
        }
    }

    /// The privileges and the roles of a GRANT or a REVOKE, as facts print them.
    fn words(&self) -> BTreeSet<String> {
        let Some(grant) = self.runner.command.grant() else { return BTreeSet::new() };
        let mut words: BTreeSet<String> =
            grant.privileges.iter().map(|word| word.to_lowercase()).collect();
        if words.contains("all") {
            words.extend(PRIVILEGES.map(str::to_owned));
        }
        words.extend(grant.roles.iter().map(|role| sql::pretty(&name_of(role))));
        words
    }
}
