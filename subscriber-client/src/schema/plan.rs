//! Which steps of a schema copy the target needs, and at which stage each runs. This does no I/O.

use pgmi_core::model::ddl::{Address, SchemaObject, Script, Stage};
use pgmi_core::model::oid::SourceOid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::catalog::{Object, PG_CLASS};
use super::steps::SchemaStep;

#[derive(Default)]
pub struct PlanFacts {
    pub source: FxHashMap<Address, Object>,
    /// The catalog and the identity of each object that the target has.
    pub present: FxHashSet<(u32, String)>,
    /// The steps that an earlier plan has not run, with their table if its copy may be running them now.
    pub pending: FxHashMap<SchemaObject, Option<SourceOid>>,
    /// For each published table and partition, the published table that has its rows.
    pub published_with: FxHashMap<SourceOid, SourceOid>,
    /// The published tables whose snapshot may be older than the dump.
    pub being_copied: FxHashSet<SourceOid>,
    /// Whether no plan has been stored for the subscription before.
    pub is_first: bool,
}

#[derive(Debug)]
pub struct Planned {
    pub id: u32,
    pub dependencies: Vec<u32>,
    pub stage: Stage,
    pub script: Script,
    /// The table that it changes, if the target already has that.
    pub existing_table: Option<String>,
}

impl Planned {
    pub fn is_any_of(&self, kinds: &[&str]) -> bool {
        self.script.object.as_ref().is_some_and(|object| kinds.contains(&object.kind.as_str()))
    }
}

impl PlanFacts {
    fn is_present(&self, object: &Object) -> bool {
        object
            .identity
            .as_ref()
            .is_some_and(|identity| self.present.contains(&(object.catalog, identity.clone())))
    }

    /// The table's identity, if the target has it.
    fn existing_table(&self, oid: u32) -> Option<&String> {
        self.source.get(&(PG_CLASS, oid)).filter(|table| self.is_present(table))?.identity.as_ref()
    }

    /// For an index, a primary key or the like.
    fn stage_of_index(&self, object: &Object, awaits_attachment: bool) -> Stage {
        let Some(table) = object.table else { return Stage::AllCopied };
        // Attaching a partition creates its parent's indexes on it, unless it has them already.
        if awaits_attachment
            && object.ancestors.iter().any(|&oid| self.existing_table(oid).is_some())
        {
            return Stage::BeforeRows;
        }
        match self.published_with.get(&table) {
            Some(root) if !self.being_copied.contains(root) => Stage::TableCopied(*root),
            _ => Stage::AllCopied,
        }
    }
}

fn after_both(a: Stage, b: Stage) -> Stage {
    match (a, b) {
        (Stage::TableCopied(a), Stage::TableCopied(b)) if a != b => Stage::AllCopied,
        _ => a.max(b),
    }
}

/// In the order in which they run.
pub fn plan(steps: &[SchemaStep], facts: &PlanFacts) -> Vec<Planned> {
    let known: FxHashMap<u32, &SchemaObject> =
        steps.iter().map(|step| (step.id, &step.object)).collect();
    // For each wanted step, its stage and whether it is optional.
    let mut wanted: FxHashMap<u32, (Stage, bool)> = FxHashMap::default();
    let mut planned = Vec::new();
    let mut to_attach = FxHashSet::default();
    let mut takes_orphans = facts.is_first;
    for step in steps {
        let own = &step.object;
        let pending = facts.pending.get(&step.object);
        let object = own.address.and_then(|address| facts.source.get(&address));
        let parents = step.dependencies.iter().filter_map(|id| wanted.get(id).copied());
        // Such as a user mapping, or the grants on an extension's or the catalog's function.
        let is_orphan =
            own.address.is_none() && !step.dependencies.iter().any(|id| known.contains_key(id));
        // A view that needs a primary key is first created empty, and gets its query as this rule.
        let is_part = object.is_none() || own.is("RULE") && own.name.ends_with(" _RETURN");
        let is_wanted = pending.is_some()
            || object.is_some_and(|object| !facts.is_present(object))
            || is_part && parents.clone().next().is_some()
            || is_orphan && takes_orphans;
        if !is_wanted {
            continue;
        }
        takes_orphans |= own.is("EXTENSION") || own.is("SERVER");
        let is_optional = is_orphan
            || own.is("EVENT TRIGGER")
            // Whoever creates it by hand owns it, and it brings its comment along.
            || own.is("COMMENT") && own.name.starts_with("EXTENSION ")
            || is_part && parents.clone().any(|(_, optional)| optional);
        if own.is("TABLE ATTACH") {
            let tables = step.dependencies.iter().filter_map(|id| known.get(id));
            let partition =
                tables.filter(|table| (&table.schema, &table.name) == (&own.schema, &own.name));
            to_attach.extend(partition.filter_map(|table| table.address));
        }
        let earliest = match object {
            Some(index) if own.is("INDEX") || own.is("CONSTRAINT") => facts.stage_of_index(
                index,
                index.table.is_some_and(|table| to_attach.contains(&(PG_CLASS, table.0))),
            ),
            _ => step.earliest,
        };
        if let Some(&Some(table)) = pending {
            wanted.insert(step.id, (Stage::TableCopied(table), is_optional));
            continue;
        }
        let stage = match parents.fold(earliest, |stage, (other, _)| after_both(stage, other)) {
            Stage::TableCopied(table) if facts.being_copied.contains(&table) => Stage::AllCopied,
            stage => stage,
        };
        wanted.insert(step.id, (stage, is_optional));
        let existing_table =
            object.and_then(|object| facts.existing_table(object.table?.0)).cloned();
        let id = step.id;
        let dependencies = step.dependencies.clone();
        planned.push((
            step.rank,
            Planned { id, dependencies, stage, script: step.script(is_optional), existing_table },
        ));
    }
    planned.sort_by_key(|(rank, step)| (step.stage, *rank));
    planned.into_iter().map(|(_, step)| step).collect()
}

#[cfg(test)]
mod tests {
    use Stage::*;

    use super::*;
    use crate::schema::steps::Rank;

    const T: SourceOid = SourceOid(1);

    /// A table with its key, a comment on the key, its grants, a foreign key, and a grant in the catalog.
    fn schema() -> (Vec<SchemaStep>, PlanFacts) {
        let list = [
            ("TABLE", Some(PG_CLASS), vec![], BeforeRows),
            ("ACL", None, vec![1], BeforeRows),
            ("CONSTRAINT", Some(2606), vec![1], AllCopied),
            ("COMMENT", None, vec![3], BeforeRows),
            ("FK CONSTRAINT", Some(2606), vec![1, 3], CaughtUp),
            ("ACL", None, vec![99], BeforeRows),
        ];
        let mut facts =
            PlanFacts { published_with: [(T, T)].into_iter().collect(), ..PlanFacts::default() };
        let step =
            |(id, (kind, catalog, dependencies, earliest)): (u32, (&str, Option<u32>, _, _))| {
                let address = catalog.map(|catalog| (catalog, id));
                let object = |(catalog, oid)| Object {
                    catalog,
                    oid,
                    identity: Some(id.to_string()),
                    table: (id > 1).then_some(T),
                    ..Object::default()
                };
                facts.source.extend(address.map(|address| (address, object(address))));
                let object = SchemaObject {
                    kind: kind.into(),
                    name: id.to_string(),
                    address,
                    ..SchemaObject::default()
                };
                SchemaStep {
                    id,
                    dependencies,
                    object,
                    sql: String::new(),
                    earliest,
                    rank: Rank::Object,
                }
            };
        ((1..).zip(list).map(step).collect(), facts)
    }

    #[test]
    fn a_plan_has_what_is_lacking_or_still_waits_each_after_what_it_needs() {
        type Case = (
            bool,
            &'static [u32],
            &'static [(u32, Option<SourceOid>)],
            bool,
            &'static [(u32, Stage)],
        );
        // First plan, present, pending, being copied; then the plan.
        let cases: [Case; 6] = [
            (
                true,
                &[],
                &[],
                false,
                &[
                    (1, BeforeRows),
                    (2, BeforeRows),
                    (6, BeforeRows),
                    (3, TableCopied(T)),
                    (4, TableCopied(T)),
                    (5, CaughtUp),
                ],
            ),
            (false, &[1, 3, 5], &[], false, &[]),
            (
                false,
                &[1, 3, 5],
                &[(2, None), (4, None)],
                false,
                &[(2, BeforeRows), (4, BeforeRows)],
            ),
            (false, &[1], &[], false, &[(3, TableCopied(T)), (4, TableCopied(T)), (5, CaughtUp)]),
            (false, &[1], &[], true, &[(3, AllCopied), (4, AllCopied), (5, CaughtUp)]),
            (false, &[1], &[(3, Some(T)), (4, Some(T))], true, &[(5, CaughtUp)]),
        ];
        for (is_first, present, pending, is_being_copied, expected) in cases {
            let (steps, mut facts) = schema();
            let object = |id: u32| &steps[id as usize - 1].object;
            facts.is_first = is_first;
            facts.present =
                present.iter().map(|&id| (object(id).address.unwrap().0, id.to_string())).collect();
            facts.pending =
                pending.iter().map(|&(id, table)| (object(id).clone(), table)).collect();
            facts.being_copied.extend(is_being_copied.then_some(T));
            let planned: Vec<(u32, Stage)> =
                plan(&steps, &facts).iter().map(|step| (step.id, step.stage)).collect();
            assert_eq!(planned, expected, "{present:?} {pending:?}");
        }
    }
}
