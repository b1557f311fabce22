//! What a statement's words say about it. Each statement is classified once, when it is read from the log.

use pgmi_core::model::lexer::Lexed;

/// One ALTER TABLE can do several things, so these are flags. All are false for a statement whose text is unknown.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct DdlKind {
    pub attaches_partition: bool,
    pub detaches_partition: bool,
    pub creates_partition: bool,
    pub is_about_partitions: bool,
    /// It renames an object or a part of one.
    pub renames: bool,
    pub renames_object: bool,
    pub sets_schema: bool,
    pub sets_persistence: bool,
    pub changes_owner: bool,
    pub adds_enum_value: bool,
    pub validates_constraint: bool,
    pub is_unique: bool,
    pub is_concurrent: bool,
    pub has_no_data: bool,
    pub uses_index: bool,
    pub enables_repack_trigger: bool,
    pub may_replace: bool,
    /// It has a comma outside parentheses, and so perhaps several actions.
    pub has_list: bool,
    pub has_drop: bool,
    pub has_if_exists: bool,
    pub cascades: bool,
    pub is_about_routines: bool,
    pub has_view_or_trigger: bool,
    /// It is a comment on a publication, a subscription or a large object.
    pub is_on_unreplicated_object: bool,
}

impl DdlKind {
    pub fn of(statement: &Lexed) -> Self {
        let has = |words: &str| statement.find(words).is_some();
        let has_any = |phrases: &[&str]| phrases.iter().any(|words| has(words));
        Self {
            attaches_partition: has("attach partition"),
            detaches_partition: has("detach partition"),
            creates_partition: has("partition of"),
            is_about_partitions: has("partition"),
            renames: has("rename"),
            renames_object: has("rename to"),
            sets_schema: has("set schema"),
            sets_persistence: has_any(&["set logged", "set unlogged"]),
            changes_owner: has("owner to"),
            adds_enum_value: has("add value"),
            validates_constraint: has("validate constraint"),
            is_unique: has("unique"),
            is_concurrent: has("concurrently"),
            has_no_data: has("with no data"),
            uses_index: has("using index"),
            enables_repack_trigger: has("enable always trigger repack_trigger"),
            may_replace: has("or replace"),
            has_list: has(","),
            has_drop: has("drop"),
            has_if_exists: has("if exists"),
            cascades: has("cascade"),
            is_about_routines: has_any(&[
                "function",
                "procedure",
                "routine",
                "functions",
                "procedures",
                "routines",
            ]),
            has_view_or_trigger: has_any(&["view", "trigger"]),
            is_on_unreplicated_object: has_any(&[
                "on publication",
                "on subscription",
                "on large object",
            ]),
        }
    }
}

#[cfg(test)]
mod tests {
    use pgmi_core::model::lexer::split;

    use super::*;

    #[test]
    fn only_keywords_classify_a_statement() {
        let none = DdlKind::default();
        for (text, expected) in [
            ("ALTER TABLE t RENAME TO u", DdlKind { renames: true, renames_object: true, ..none }),
            ("alter table t rename a to b", DdlKind { renames: true, ..none }),
            (
                "ALTER TABLE t DROP a CASCADE, SET LOGGED",
                DdlKind {
                    has_drop: true,
                    cascades: true,
                    has_list: true,
                    sets_persistence: true,
                    ..none
                },
            ),
            ("COMMENT ON TABLE \"drop\" IS 'rename to' -- cascade", none),
        ] {
            assert_eq!(DdlKind::of(&split(text, true).unwrap()[0]), expected, "{text}");
        }
    }
}
