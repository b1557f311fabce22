//! What a command prints as its result.

use std::fmt::Display;
use std::io::Write;

use crate::pg::{label, read_only};

/// Prints a result. A reader that has gone away is no reason to fail.
pub fn say(line: impl Display) {
    let _ = writeln!(
        std::io::stdout(),
        "{}{}",
        label::prefix(),
        read_only::adapt_fixes(line.to_string())
    );
}

pub fn say_servers(source: impl Display, target: impl Display) {
    say(format!("source: {source}"));
    say(format!("target: {target}"));
}
