//! Saying which part of a connection string libpq has refused.
//!
//! libpq's own complaint quotes whatever it has stumbled over, which can be a password or a part of one. So the string is
//! parsed piece by piece here, and only what is sure to be a keyword is repeated.

use std::ffi::CString;

use pgmi_core::model::spelling::nearest;

use super::raw;

fn parse(text: &str) -> Option<Vec<(String, String)>> {
    raw::parse_conninfo(&CString::new(text).ok()?).ok()
}

pub(super) fn is_secret(keyword: &str) -> bool {
    keyword == "options"
        || ["password", "secret", "scram_"].iter().any(|word| keyword.contains(word))
}

/// For a URI that libpq does not take.
pub(super) fn of_uri(uri: &str) -> String {
    let (address, query) = uri.split_once('?').unwrap_or((uri, ""));
    // A password with a question mark has no query after it, whatever it looks like.
    if parse(address).is_none() || query.contains('@') {
        return match address.rsplit_once('@') {
            Some((_, rest)) if parse(&format!("postgresql://{rest}")).is_none() => {
                "its host, port or database is malformed"
            }
            None if !query.contains('@') => "its host, port or database is malformed",
            _ => "its user or password has a special character that is not percent-encoded",
        }
        .to_owned();
    }
    let mut previous = None;
    for pair in query.split('&') {
        let keyword = pair.split('=').next().unwrap_or_default();
        if parse(&format!("postgresql://?{pair}")).is_none() {
            return of_parameter(
                keyword,
                pair.contains('='),
                previous,
                "percent-encode its special characters",
            );
        }
        previous = Some(keyword);
    }
    "its parameters are malformed".to_owned()
}

/// For a list of keywords and values that libpq does not take.
pub(super) fn of_keywords(text: &str) -> String {
    let ends = text.char_indices().filter(|(_, c)| c.is_whitespace()).map(|(at, _)| at);
    // A prefix that ends with an equals sign would parse, but would part a keyword from its value.
    let is_whole =
        |&end: &usize| !text[..end].trim_end().ends_with('=') && parse(&text[..end]).is_some();
    let good_ends: Vec<usize> =
        ends.filter(is_whole).filter(|&end| !text[..end].ends_with(char::is_whitespace)).collect();
    let keyword_at = |at: usize| {
        text[at..]
            .trim_start()
            .split(|c: char| c == '=' || c.is_whitespace())
            .next()
            .unwrap_or_default()
    };
    let (start, previous) = match good_ends[..] {
        [] => (0, None),
        [only] => (only, Some(keyword_at(0))),
        [.., before, last] => (last, Some(keyword_at(before))),
    };
    let keyword = keyword_at(start);
    let has_value = text[start..].trim_start()[keyword.len()..].trim_start().starts_with('=');
    of_parameter(keyword, has_value, previous, "put it in single quotes, and close them")
}

/// `previous` is the keyword before it, of whose value it may be the rest.
fn of_parameter(keyword: &str, has_value: bool, previous: Option<&str>, remedy: &str) -> String {
    let known = raw::known_keywords();
    let near = nearest(keyword, &known);
    let bad_value = |keyword: &str| format!("the value of {keyword} is malformed; {remedy}");
    match (near, previous) {
        (Some(near), _) if near == keyword && has_value => bad_value(keyword),
        (Some(near), _) if has_value => {
            format!("it has the unknown parameter {keyword}; did you mean {near}?")
        }
        (_, Some(previous)) if is_secret(previous) => {
            format!("the parameter after {previous} is unknown, or else {}", bad_value(previous))
        }
        _ if has_value && keyword.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) => {
            format!("it has the unknown parameter {keyword}")
        }
        (Some(near), _) if near == keyword => format!("the parameter {keyword} lacks its ="),
        (_, Some(previous)) => {
            format!("what follows the value of {previous} is not of the form keyword=value")
        }
        (_, None) => "it does not begin with keyword=value".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parameter_is_named_and_no_part_of_a_password() {
        for (text, expected) in [
            ("host=a password=hush dbnme=b", "unknown parameter dbnme; did you mean dbname?"),
            ("colour=red password=hush", "unknown parameter colour"),
            ("host = a  Password=hush", "did you mean password?"),
            ("host=a password=big hush", "the value of password is malformed"),
            ("password=big hush=1 host=a", "the value of password is malformed"),
            ("host=a password='hush port=1", "the value of password is malformed"),
            ("host=a password hush", "the parameter password lacks its ="),
            ("host=a hush", "what follows the value of host"),
            (
                "postgresql://u:hush@a/b?sslmod=require",
                "unknown parameter sslmod; did you mean sslmode?",
            ),
            ("postgresql://a/b?password=hush%zz", "the value of password is malformed"),
            ("postgresql://a/b?password=big&hush=1", "the value of password is malformed"),
            ("postgresql://u:hush%zz@a/b", "its user or password"),
            ("postgresql://u:hush@[::1/b", "its host, port or database"),
        ] {
            assert_eq!(parse(text), None, "{text}");
            let said = if text.contains("://") { of_uri(text) } else { of_keywords(text) };
            assert!(said.contains(expected) && !said.contains("hush"), "{text}: {said}");
        }
    }
}
