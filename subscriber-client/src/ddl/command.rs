//! Gathers the log's rows into commands, and finds each one's statement in its query string. This does
//! no I/O.

use std::collections::BTreeMap;

use pgmi_core::model::captured::{
    CapturedSession, CapturedStatement, Drops, LogEvent, Rewrite, StatementFacts,
};
use pgmi_core::model::lexer::{self, Lexed};
use pgmi_core::model::settings::ValueSetting;
use pgmi_core::model::sql;

use super::kind::DdlKind;

/// One DDL statement of the source, with all that was recorded of it.
#[derive(Debug, Default)]
pub struct Command {
    /// Its number among those of its transaction, from 1.
    pub number: u32,
    pub xid: u64,
    pub tag: String,
    /// `None` if it cannot be found for certain.
    pub statement: Option<Lexed>,
    pub kind: DdlKind,
    pub session: CapturedSession,
    pub has_objects: bool,
    pub facts: StatementFacts,
    pub drops: Drops,
    pub rewrites: Vec<Rewrite>,
    /// How many statements the user's event triggers have run after it had done its work. The log has them before it.
    pub followers: u32,
}

impl Command {
    /// One of the source's definitions, to run as this statement's role. Those print under fixed settings.
    pub fn for_definition(&self, statement: Lexed, path: &[&str]) -> Self {
        const MODIFIERS: [&str; 6] =
            ["or", "replace", "unique", "unlogged", "constraint", "default"];
        let words = (0..statement.tokens.len())
            .filter(|&at| !MODIFIERS.iter().any(|word| statement.has_at(at, word)));
        let has_kind = ["create", "alter", "drop"].iter().any(|verb| statement.starts_with(verb));
        let tag =
            sql::join(words.take(1 + usize::from(has_kind)).map(|at| statement.token(at)), " ");
        let mut session = self.session.clone();
        session.path = path.iter().map(|schema| (*schema).to_owned()).collect();
        let fixed = ValueSetting::ALL.map(ValueSetting::fixed).into_iter();
        let others = [("standard_conforming_strings", "on"), ("transform_null_equals", "off")];
        session
            .settings
            .extend(fixed.chain(others).map(|(name, value)| (name.to_owned(), value.to_owned())));
        let facts = StatementFacts {
            tables: self.facts.tables.clone(),
            default_privileges: self.facts.default_privileges.clone(),
            ..StatementFacts::default()
        };
        Self {
            tag,
            kind: DdlKind::of(&statement),
            statement: Some(statement),
            session,
            facts,
            ..Self::default()
        }
    }
}

/// Takes the rows of one transaction, in their order.
#[derive(Default)]
pub struct Gatherer {
    statements: u32,
    /// What has come of the statements that have not ended yet, by their levels.
    unfinished: BTreeMap<u32, Command>,
    /// The id of the last text, and those of its statements that fire event triggers.
    text: (String, Vec<Lexed>),
}

impl Gatherer {
    pub fn push(&mut self, event: LogEvent) -> Option<Command> {
        match event {
            LogEvent::ExtensionStart => {}
            LogEvent::Drop(Drops { level, objects, has_others, is_complete }) => {
                let drops = &mut self.unfinished.entry(level).or_default().drops;
                drops.is_complete = is_complete;
                drops.objects.extend(objects);
                drops.has_others |= has_others;
            }
            LogEvent::Rewrite(rewrite) => {
                self.unfinished.entry(rewrite.level).or_default().rewrites.push(rewrite)
            }
            LogEvent::Statement(statement) => return Some(self.finish(*statement)),
        }
        None
    }

    fn finish(
        &mut self,
        CapturedStatement {
            level,
            xid,
            tag,
            facts,
            session,
            is_nested,
            number_in_text,
            text_id,
            text,
        }: CapturedStatement,
    ) -> Command {
        if let Some(text) = text {
            let is_standard = session.has_standard_strings();
            let statements = if is_nested {
                split_frame(&text, is_standard)
            } else {
                lexer::split(&text, is_standard)
            };
            self.text = (
                text_id.clone(),
                statements.into_iter().flatten().filter(fires_triggers).collect(),
            );
        }
        let statement = (self.text.0 == text_id)
            .then(|| pick(&self.text.1, &tag, number_in_text, is_nested))
            .flatten()
            .map(|statement| with_login(statement, &tag, &session));
        self.statements += 1;
        let parts = self.unfinished.remove(&level).unwrap_or_default();
        for outer in self.unfinished.values_mut().filter(|outer| !outer.drops.objects.is_empty()) {
            outer.followers += 1;
        }
        let has_objects = facts.is_some();
        let mut facts = facts.unwrap_or_default();
        if parts.followers > 0 {
            // These show the work of the followers too, which is checked with each of them.
            facts.outcome.facts = None;
        }
        Command {
            number: self.statements,
            xid,
            tag,
            kind: statement.as_ref().map(DdlKind::of).unwrap_or_default(),
            statement,
            session,
            has_objects,
            facts,
            ..parts
        }
    }
}

/// Where a statement names a role, SESSION_USER would be pgmi's on the target. In a query or an expression it is a value.
fn with_login(statement: &Lexed, tag: &str, session: &CapturedSession) -> Lexed {
    const BEFORE_ROLE: [&str; 8] =
        ["to", "from", ",", "authorization", "for", "role", "by", "group"];
    let has_query = tag.starts_with("CREATE ")
        && ["VIEW", "FUNCTION", "PROCEDURE", "RULE"].iter().any(|kind| tag.ends_with(kind));
    let text = statement.with_each(|at| {
        let names_role = statement.has_at(at, "session_user")
            && statement.tokens[at].depth == 0
            && BEFORE_ROLE.iter().any(|word| statement.has_at(at.saturating_sub(1), word));
        session.login.as_deref().filter(|_| names_role && !has_query).map(sql::ident)
    });
    if text == statement.text {
        return statement.clone();
    }
    lexer::split(&text, session.has_standard_strings())
        .and_then(|mut found| found.pop())
        .unwrap_or_else(|| statement.clone())
}

/// The statements in the first frame of a call stack. Nothing marks where its text ends, but no shorter
/// text than the true one is both complete and followed by another frame.
fn split_frame(frames: &str, has_standard_strings: bool) -> Option<Vec<Lexed>> {
    let rest = frames.strip_prefix("SQL statement \"")?;
    let ends_frame = |&at: &usize| {
        at + 1 == rest.len()
            || ["\nPL/", "\nSQL "].iter().any(|next| rest[at + 1..].starts_with(next))
    };
    let mut ends = rest.match_indices('"').map(|(at, _)| at).filter(ends_frame);
    ends.find_map(|end| lexer::split(&rest[..end], has_standard_strings))
}

/// REINDEX is left out, since it fires them only from 17 on; the source does not count it either.
fn fires_triggers(statement: &Lexed) -> bool {
    const SHARED: [&str; 7] =
        ["database", "tablespace", "role", "event trigger", "system", "group", "parameter"];
    let is_shared = |at: usize| SHARED.iter().any(|kind| statement.has_at(at, kind));
    // A table may be called "database" too, and then no name follows that word.
    let names_shared = |on: usize| {
        is_shared(on + 1)
            && !["to", "from", ",", "."].iter().any(|word| statement.has_at(on + 2, word))
    };
    let first =
        (0..statement.tokens.len()).find(|&at| statement.token(at) != "(").unwrap_or_default();
    match statement.token(first).to_ascii_lowercase().as_str() {
        "create" | "alter" | "drop" => {
            !is_shared(1) && (!statement.has_at(1, "user") || statement.has_at(2, "mapping"))
        }
        "grant" | "revoke" | "comment" | "security" => {
            statement.find("on").is_some_and(|on| !names_shared(on))
        }
        "refresh" | "import" => true,
        "select" | "with" => statement.find("into").is_some_and(|at| {
            !["insert", "merge"].iter().any(|verb| statement.has_at(at.saturating_sub(1), verb))
        }),
        _ => false,
    }
}

fn agrees(statement: &Lexed, tag: &str) -> bool {
    const MAX_OPTIONS: usize = 6;
    let mut words = tag.split(' ');
    match (words.next().unwrap_or_default(), words.next()) {
        ("SELECT", _) => statement.find("into").is_some(),
        (verb, kind) => {
            statement.starts_with(verb)
                && kind.is_none_or(|kind| (1..=MAX_OPTIONS).any(|at| statement.has_at(at, kind)))
        }
    }
}

/// A function may run one text again and again, and its count then goes on.
fn pick<'a>(
    statements: &'a [Lexed],
    tag: &str,
    number_in_text: usize,
    is_nested: bool,
) -> Option<&'a Lexed> {
    let at = number_in_text.checked_sub(1)?;
    let counted = statements.get(if is_nested { at.checked_rem(statements.len())? } else { at });
    counted.filter(|statement| agrees(statement, tag)).or_else(|| {
        let mut agreeing = statements.iter().filter(|statement| agrees(statement, tag));
        agreeing.next().filter(|_| agreeing.next().is_none())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_and_the_tag_find_a_statement_or_none() {
        let shared = "CREATE ROLE r; GRANT r TO s; GRANT ALL ON DATABASE d TO r; COMMENT ON ROLE r IS 'x'; ALTER USER u; \
                      INSERT INTO t SELECT 1; WITH a AS (SELECT) INSERT INTO t TABLE a; GRANT ALL ON database TO r; DROP TABLE a; DROP TABLE b";
        let looped = "SQL statement \"DROP TABLE \"a\"\nCASCADE; DROP TABLE \"b\"\"\nPL/pgSQL function f() line 1 at EXECUTE\nSQL statement \"DROP TABLE c\"";
        for (text, is_nested, tag, number_in_text, expected) in [
            (shared, false, "GRANT", 1, Some("GRANT ALL ON database TO r")),
            (shared, false, "DROP TABLE", 3, Some("DROP TABLE b")),
            (shared, false, "DROP TABLE", 1, None),
            (shared, false, "DROP TABLE", 4, None),
            (shared, false, "CREATE TABLE", 1, None),
            ("SELECT 1; SELECT 1 INTO t", false, "SELECT INTO", 1, Some("SELECT 1 INTO t")),
            (looped, true, "DROP TABLE", 3, Some("DROP TABLE \"a\"\nCASCADE")),
            (looped, true, "DROP TABLE", 4, Some("DROP TABLE \"b\"")),
            (
                "SQL function \"f\" statement 1\nSQL statement \"DROP TABLE c\"",
                true,
                "DROP TABLE",
                1,
                None,
            ),
        ] {
            let statement = CapturedStatement {
                tag: tag.into(),
                is_nested,
                number_in_text,
                text: Some(text.into()),
                ..CapturedStatement::default()
            };
            let command = Gatherer::default().finish(statement);
            assert_eq!(
                command.statement.map(|found| found.text).as_deref(),
                expected,
                "{tag} {number_in_text}"
            );
        }
    }

    #[test]
    fn a_statement_never_takes_the_text_of_another() {
        let mut gatherer = Gatherer::default();
        let statement = |text_id: &str, text: Option<&str>| CapturedStatement {
            tag: "DROP TABLE".into(),
            number_in_text: 1,
            text_id: text_id.into(),
            text: text.map(str::to_owned),
            ..CapturedStatement::default()
        };
        assert!(gatherer.finish(statement("1", Some("DROP TABLE a"))).statement.is_some());
        assert!(gatherer.finish(statement("1", None)).statement.is_some());
        assert!(gatherer.finish(statement("2", None)).statement.is_none());
    }
}
