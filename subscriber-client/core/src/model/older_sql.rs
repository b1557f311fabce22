//! How an older server spells the words of pgmi's catalog queries.
//!
//! A query is written once, for PostgreSQL 14 and later, in words that all versions know wherever there are such.
//! `Capabilities::spell` replaces the others from the table here. It leaves what is quoted, and so the users' names and values.

use super::lexer;

/// The version that brought some words, those words, and what stands for them before it. Words that end in a
/// parenthesis are a function's name, and `{1}` and `{2}` are its arguments.
type Spelling = (i32, &'static str, &'static str);

const SPELLINGS: &[Spelling] = &[
    (14, "attcompression", "''::\"char\""),
    (14, "inhdetachpending", "false"),
    (14, "pg_get_function_sqlbody(", "NULL"),
    (
        14,
        "pg_stat_progress_copy",
        "(SELECT 0 AS pid, 0 AS bytes_processed WHERE false) AS progress",
    ),
    (14, "pg_stat_wal", "(SELECT 0 AS wal_bytes, NULL::timestamptz AS stats_reset) AS wal"),
    (14, "prosqlbody", "NULL"),
    (14, "rngmultitypid", "NULL::oid"),
    (14, "typsubscript = 'array_subscript_handler'::regproc", "(typelem <> 0 AND typlen = -1)"),
    // The statement's start is the earliest time at which its wait may have begun.
    (
        14,
        "waitstart",
        "coalesce((SELECT query_start FROM pg_stat_get_activity(pg_locks.pid)), '-infinity')",
    ),
    (13, "pubviaroot", "false"),
    (
        13,
        "regcollation(",
        "(SELECT concat(CASE WHEN NOT pg_collation_is_visible(k.oid) THEN k.collnamespace::regnamespace || '.' END, quote_ident(k.collname)) \
         FROM (SELECT {1}) AS given (wanted) JOIN pg_collation k ON k.oid = given.wanted)",
    ),
    (13, "stxstattarget", "(-1)"),
    // Before 13, the trigger that a partition inherits counts as internal.
    (13, "tgparentid", "tgisinternal::int"),
    (12, "AS MATERIALIZED", "AS"),
    (12, "attgenerated", "''::\"char\""),
    (12, "collisdeterministic", "true"),
    (
        12,
        "pg_partition_ancestors(",
        "unnest(ARRAY(WITH RECURSIVE above (step) AS (SELECT ({1})::oid UNION ALL \
         SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = step WHERE (SELECT relispartition FROM pg_class WHERE oid = step)) \
         SELECT step::regclass FROM above WHERE (SELECT relispartition OR relkind = 'p' FROM pg_class WHERE oid = step))) AS relid",
    ),
    (
        12,
        "pg_partition_tree(",
        "unnest(ARRAY(WITH RECURSIVE below (step) AS (SELECT ({1})::oid UNION ALL \
         SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = step WHERE (SELECT relispartition FROM pg_class WHERE oid = inhrelid)) \
         SELECT step::regclass FROM below WHERE (SELECT relispartition OR relkind = 'p' FROM pg_class WHERE oid = step))) AS relid",
    ),
    (12, "SET plan_cache_mode = force_generic_plan", ""),
    (12, "set_config('plan_cache_mode', 'force_generic_plan', true)", "NULL"),
    (12, "set_config('plan_cache_mode', NULL, true)", "NULL"),
    (11, "aggfinalmodify", "CASE aggkind WHEN 'n' THEN 'r' ELSE 'w' END"),
    (11, "aggmfinalmodify", "CASE aggkind WHEN 'n' THEN 'r' ELSE 'w' END"),
    (11, "atthasmissing", "false"),
    (11, "attmissingval", "NULL"),
    (11, "conparentid", "0::oid"),
    (
        11,
        "hashtextextended(",
        "('x' || left(md5(({1})::text || ' ' || ({2})::text), 16))::bit(64)::int8",
    ),
    (11, "indnkeyatts", "indnatts"),
    (11, "prokind", "CASE WHEN proisagg THEN 'a' WHEN proiswindow THEN 'w' ELSE 'f' END"),
    // pgmi finds a TRUNCATE by itself there, and follows it for a publication that has deletes.
    (11, "pubtruncate", "pubdelete"),
    (11, "SET jit = off", ""),
    (11, "starts_with(", "(strpos({1}, {2}) = 1)"),
];

/// `lacks` says whether the server is older than a version.
pub(super) fn spell(text: &str, lacks: impl Fn(i32) -> bool) -> String {
    let needed: Vec<&Spelling> = SPELLINGS.iter().filter(|&&(since, ..)| lacks(since)).collect();
    if needed.is_empty() { text.to_owned() } else { spell_with(text, &needed) }
}

fn spell_with(mut rest: &str, spellings: &[&Spelling]) -> String {
    let mut spelled = String::with_capacity(rest.len());
    while !rest.is_empty() {
        let (token, after) = split_token(rest);
        // What stands for a column or a function needs no table or schema before it.
        let unqualified = after.strip_prefix('.').filter(|_| starts_in_word(token));
        let found = replacement(unqualified.unwrap_or(rest), spellings);
        spelled.push_str(found.as_ref().map_or(token, |(older, _)| older));
        rest = found.map_or(after, |(_, after)| after);
    }
    spelled
}

fn starts_in_word(text: &str) -> bool {
    text.bytes().next().is_some_and(lexer::is_in_word)
}

/// What stands for the words at the start of `text`, and the text after them.
fn replacement<'a>(text: &'a str, spellings: &[&Spelling]) -> Option<(String, &'a str)> {
    spellings.iter().find_map(|&&(_, newer, older)| {
        let after = text.strip_prefix(newer)?;
        if !newer.ends_with('(') {
            return (!starts_in_word(after)).then(|| (older.to_owned(), after));
        }
        let (arguments, after) = split_arguments(after)?;
        let mut parts = older.split(['{', '}']);
        let mut call = parts.next()?.to_owned();
        while let Some(number) = parts.next() {
            let argument = arguments.get(number.parse::<usize>().ok()? - 1)?;
            call += &spell_with(argument.trim(), spellings);
            call += parts.next()?;
        }
        Some((call, after))
    })
}

/// `text` follows an opening parenthesis. It also returns the text after the closing one.
fn split_arguments(text: &str) -> Option<(Vec<&str>, &str)> {
    let mut arguments = Vec::new();
    let mut start = text;
    let mut rest = text;
    let mut depth = 0;
    while !rest.is_empty() {
        let (token, after) = split_token(rest);
        match token {
            "," | ")" if depth == 0 => {
                arguments.push(&start[..start.len() - rest.len()]);
                if token == ")" {
                    return Some((arguments, after));
                }
                start = after;
            }
            "(" | "[" => depth += 1,
            ")" | "]" => depth -= 1,
            _ => {}
        }
        rest = after;
    }
    None
}

/// pgmi puts only the bodies of its own functions between dollar signs, so that text counts as code.
fn split_token(text: &str) -> (&str, &str) {
    let length =
        if text.starts_with('$') { Some(1) } else { lexer::length_of_next(text.as_bytes()) };
    text.split_at(length.unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_words_that_a_version_lacks_are_replaced_and_never_what_is_quoted() {
        for (major, newer, older) in [
            (14, "SELECT inhdetachpending", "SELECT inhdetachpending"),
            (13, "SELECT inhdetachpending, pubviaroot", "SELECT false, pubviaroot"),
            (
                12,
                "SELECT p.pubviaroot, my_pubviaroot, pubviaroot2",
                "SELECT false, my_pubviaroot, pubviaroot2",
            ),
            (
                10,
                "SELECT 'pubviaroot''s', t.\"prokind\" -- prokind's\n, indnkeyatts",
                "SELECT 'pubviaroot''s', t.\"prokind\" -- prokind's\n, indnatts",
            ),
            (10, "DO $$ SELECT $1, conparentid $$", "DO $$ SELECT $1, 0::oid $$"),
            (
                10,
                "pg_catalog.starts_with(f(a, ARRAY[b, indnkeyatts]), '{1},)') OR é",
                "(strpos(f(a, ARRAY[b, indnatts]), '{1},)') = 1) OR é",
            ),
            (10, "starts_with(a, 'no end", "starts_with(a, 'no end"),
        ] {
            assert_eq!(spell(newer, |since| major < since), older);
        }
    }
}
