//! Splits a query string into statements, by the rules that psql has for it. This does no I/O.

use std::ops::Range;

#[derive(Debug, Clone, PartialEq)]
pub struct Token {
    /// Its bytes in the statement's text.
    pub at: Range<usize>,
    /// How many parentheses are open around it.
    pub depth: u32,
}

/// One statement, from its first token to its last.
#[derive(Debug, Clone, Default)]
pub struct Lexed {
    pub text: String,
    pub tokens: Vec<Token>,
}

impl Lexed {
    /// Empty past the end.
    pub fn token(&self, at: usize) -> &str {
        self.tokens.get(at).map_or("", |token| &self.text[token.at.clone()])
    }

    /// Whether these keywords or signs, with spaces between them, stand at this token.
    pub fn has_at(&self, at: usize, words: &str) -> bool {
        words.split(' ').zip(at..).all(|(word, at)| self.token(at).eq_ignore_ascii_case(word))
    }

    pub fn starts_with(&self, words: &str) -> bool {
        self.has_at(0, words)
    }

    /// Each place outside parentheses at which the words stand.
    pub fn find_all<'a>(&'a self, words: &'a str) -> impl Iterator<Item = usize> + 'a {
        (0..self.tokens.len())
            .filter(move |&at| self.tokens[at].depth == 0 && self.has_at(at, words))
    }

    pub fn find(&self, words: &str) -> Option<usize> {
        self.find_all(words).next()
    }

    /// The text of these tokens, with all that is between them.
    pub fn span(&self, tokens: Range<usize>) -> &str {
        let first_and_last = self.tokens.get(tokens).and_then(|some| some.first().zip(some.last()));
        first_and_last.map_or("", |(first, last)| &self.text[first.at.start..last.at.end])
    }

    /// The text with these tokens replaced.
    pub fn with(&self, tokens: Range<usize>, replacement: &str) -> String {
        let parts =
            [self.span(0..tokens.start), replacement, self.span(tokens.end..self.tokens.len())];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    }

    /// The text, with each token replaced for which `replacement` has another.
    pub fn with_each(&self, replacement: impl Fn(usize) -> Option<String>) -> String {
        let mut text = self.text.clone();
        for (at, token) in self.tokens.iter().enumerate().rev() {
            replacement(at).iter().for_each(|new| text.replace_range(token.at.clone(), new));
        }
        text
    }

    /// Where the name that starts at this token ends, with its schema.
    pub fn end_of_name(&self, mut at: usize) -> usize {
        while self.token(at + 1) == "." {
            at += 2;
        }
        at + 1
    }
}

pub(super) fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// The length of the white space and the comments of one line at the start of `rest`.
fn blank(rest: &[u8]) -> usize {
    let mut at = 0;
    loop {
        at += match &rest[at..] {
            [b'-', b'-', line @ ..] => {
                2 + line.iter().take_while(|byte| !b"\n\r".contains(byte)).count()
            }
            [byte, ..] if byte.is_ascii_whitespace() => 1,
            _ => return at,
        };
    }
}

/// The length of the quoted text at the start of `rest`. A string that goes on in a later line does so
/// with the same escapes.
fn quoted(rest: &[u8], has_escapes: bool) -> Option<usize> {
    let quote = rest[0];
    let mut at = 1;
    loop {
        match *rest.get(at)? {
            b'\\' if has_escapes => at += 2,
            byte if byte != quote => at += 1,
            _ => {
                let gap = blank(&rest[at + 1..]);
                let goes_on = gap == 0 || quote == b'\'' && rest[at + 1..][..gap].contains(&b'\n');
                if !(goes_on && rest.get(at + 1 + gap) == Some(&quote)) {
                    return Some(at + 1);
                }
                at += gap + 2;
            }
        }
    }
}

fn block_comment(rest: &[u8]) -> Option<usize> {
    let mut open = 1;
    let mut at = 2;
    while open > 0 {
        (open, at) = match rest.get(at..at + 2)? {
            b"/*" => (open + 1, at + 2),
            b"*/" => (open - 1, at + 2),
            _ => (open, at + 1),
        };
    }
    Some(at)
}

/// The length of what starts `rest`, and whether that is a token. `None` if it has no end.
fn next(rest: &[u8], has_standard_strings: bool) -> Option<(usize, bool)> {
    let run = |from: usize, goes_on: fn(u8) -> bool| {
        from + rest[from..].iter().take_while(|&&byte| goes_on(byte)).count()
    };
    Some(match rest {
        [b'-', b'-', ..] => (run(2, |byte| byte != b'\n' && byte != b'\r'), false),
        [b'/', b'*', ..] => (block_comment(rest)?, false),
        [b'\'', ..] => (quoted(rest, !has_standard_strings)?, true),
        [b'e' | b'E', b'\'', ..] => (1 + quoted(&rest[1..], true)?, true),
        [b'"', ..] => (quoted(rest, false)?, true),
        [b'$', second, ..]
            if !second.is_ascii_digit() && rest.get(run(1, is_in_word)) == Some(&b'$') =>
        {
            let (tag, body) = rest.split_at(run(1, is_in_word) + 1);
            (2 * tag.len() + body.windows(tag.len()).position(|part| part == tag)?, true)
        }
        [first, ..] if first.is_ascii_digit() => (run(1, |byte| byte.is_ascii_digit()), true),
        [first, ..] if is_in_word(*first) => {
            (run(1, |byte| is_in_word(byte) || byte == b'$'), true)
        }
        _ => (1, rest.first().is_some_and(|byte| !byte.is_ascii_whitespace() && *byte != 0x0b)),
    })
}

/// The length of the token, the comment or the space that starts `rest`. `None` if it has no end.
pub(super) fn length_of_next(rest: &[u8]) -> Option<usize> {
    next(rest, true).map(|(length, _)| length)
}

/// For statements that were written with `standard_conforming_strings` off, which a server of 19 cannot read. Each string
/// with a backslash becomes an escape string, which means the same under either setting.
pub fn with_escape_strings(mut rest: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(rest.len());
    while !rest.is_empty() {
        let (token, after) =
            rest.split_at(next(rest, false).map_or(rest.len(), |(length, _)| length));
        if token.starts_with(b"'") && token.contains(&b'\\') {
            // The string may follow the name of its type with no space. N is short for one.
            match text.as_slice() {
                [.., before, b'n' | b'N'] if !is_in_word(*before) => text.extend(b"char "),
                [.., last] if is_in_word(*last) => text.push(b' '),
                _ => {}
            }
            text.push(b'E');
        }
        text.extend(token);
        rest = after;
    }
    text
}

/// `None` if a string, a name or a comment has no end.
pub fn split(text: &str, has_standard_strings: bool) -> Option<Vec<Lexed>> {
    let mut statements = Vec::new();
    let mut tokens = Vec::<Token>::new();

    let mut at = 0;
    let mut depth = 0u32;
    let mut is_in_body = false;
    let mut end_statement = |tokens: &mut Vec<Token>| {
        if let Some((start, end)) =
            tokens.first().zip(tokens.last()).map(|(first, last)| (first.at.start, last.at.end))
        {
            let moved = |Token { at, depth }| Token { at: at.start - start..at.end - start, depth };
            statements.push(Lexed {
                text: text[start..end].to_owned(),
                tokens: tokens.drain(..).map(moved).collect(),
            });
        }
    };
    while at < text.len() {
        let (length, is_token) = next(&text.as_bytes()[at..], has_standard_strings)?;
        let range = at..at + length;
        let word = text.get(at..at + length)?;
        at += length;
        if word == ";" && depth == 0 && !is_in_body {
            end_statement(&mut tokens);
        } else if is_token {
            let is = |token: Option<&Token>, word: &str| {
                token.is_some_and(|token| text[token.at.clone()].eq_ignore_ascii_case(word))
            };

            match word.to_ascii_lowercase().as_str() {
                ")" => depth = depth.saturating_sub(1),
                "atomic"
                    if depth == 0 && is(tokens.last(), "begin") && is(tokens.first(), "create") =>
                {
                    is_in_body = true
                }
                // Any other END closes a CASE, or names a column.
                "end" if is(tokens.last(), ";") || is(tokens.last(), "atomic") => {
                    is_in_body = false
                }
                _ => {}
            }
            tokens.push(Token { at: range, depth });
            depth += u32::from(word == "(");
        }
    }
    end_statement(&mut tokens);
    Some(statements)
}

#[cfg(test)]
mod tests {

    #[test]
    fn only_a_semicolon_outside_quotes_comments_parentheses_and_bodies_ends_a_statement() {
        for (text, is_standard, expected) in [
            (" a;; b -- c;\n ; /* d /* ; */ ; */", true, Some(vec!["a", "b"])),
            (r#"a ';''\'; "b;"""; c"#, true, Some(vec![r"a ';''\'", r#""b;""""#, "c"])),
            (r"a '\';'; b", false, Some(vec![r"a '\';'", "b"])),
            ("a E'x'\n'\\';'; type'\\'; é", true, Some(vec!["a E'x'\n'\\';'", r"type'\'", "é"])),
            (
                "a $x$ $$ ; $x$; b$c$; $1; d (e; f)",
                true,
                Some(vec!["a $x$ $$ ; $x$", "b$c$", "$1", "d (e; f)"]),
            ),
            (
                "BEGIN; CREATE f() BEGIN ATOMIC a; CASE t.end END AS end; END; END",
                true,
                Some(vec!["BEGIN", "CREATE f() BEGIN ATOMIC a; CASE t.end END AS end; END", "END"]),
            ),
            ("a E'x'\n-- b\n'\\';'; c", true, Some(vec!["a E'x'\n-- b\n'\\';'", "c"])),
            (
                "CREATE BEGIN ATOMIC a 1 end; END; b",
                true,
                Some(vec!["CREATE BEGIN ATOMIC a 1 end; END", "b"]),
            ),
            ("a 'b", true, None),
            ("a $$ b $", true, None),
            ("a /* /* */", true, None),
            ("a E'\\", true, None),
        ] {
            let found = super::split(text, is_standard);
            let texts = found.as_ref().map(|found| {
                found.iter().map(|statement| statement.text.as_str()).collect::<Vec<_>>()
            });
            assert_eq!(texts, expected, "{text}");
        }
    }

    #[test]
    fn strings_with_backslashes_become_escape_strings() {
        for (written, expected) in [
            (
                r"SELECT 'a', 'b\'c', E'\d', $$'\'$$ -- '\'",
                r"SELECT 'a', E'b\'c', E'\d', $$'\'$$ -- '\'",
            ),
            (r"SELECT text'\\', N'\n', json'\\'", r"SELECT text E'\\', Nchar E'\n', json E'\\'"),
        ] {
            assert_eq!(super::with_escape_strings(written.as_bytes()), expected.as_bytes());
        }
    }
}
