//! What a source before 14 prints in its own way in a definition, although the target has the same object.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

/// A constant of a type that is made of floats, or a number in quotes that may be a float.
static CONSTANT: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"'[^']*'::(real|double precision|point|line|lseg|box|path|polygon|circle)\b|'-?\d+[.e][\de+-]+'[,)]").ok()
});
static NUMBER: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"\d+(\.\d+)?(e[+-]\d+)?").ok());

/// A `real` never prints with more significant digits than this.
const DIGITS_OF_REAL: usize = 9;

/// `kind` is that of a `Fact`. The result is only for comparing.
pub fn as_newer_versions_print(kind: &str, definition: &str) -> String {
    match (kind, definition.split_once('\n')) {
        // From 14 on, each argument of a procedure has its mode.
        ("function", Some((head, body))) => {
            format!(
                "{}\n{body}",
                with_shortest_floats(head, false).replace("(IN ", "(").replace(", IN ", ", ")
            )
        }
        ("trigger", _) => with_shortest_floats(definition, false).replacen(
            " EXECUTE PROCEDURE ",
            " EXECUTE FUNCTION ",
            1,
        ),

        ("table" | "foreign table", _) => with_shortest_floats(definition, true),
        _ => with_shortest_floats(definition, false),
    }
}

/// A constant in a partition's bound has no cast, so only its digits tell its type.
fn with_shortest_floats(text: &str, is_bound: bool) -> String {
    let (Some(constant), Some(number)) = (&*CONSTANT, &*NUMBER) else { return text.to_owned() };
    let shorten = |found: &Captures| {
        let type_name = found.get(1).map(|name| name.as_str());
        let shortest = |digits: &Captures| {
            let double = digits[0].parse::<f64>().unwrap_or_default().to_string();
            let is_short = double.replace('.', "").trim_matches('0').len() <= DIGITS_OF_REAL;
            match type_name {
                None if !is_bound => digits[0].to_owned(),
                None | Some("real") if is_short => {
                    double.parse::<f32>().unwrap_or_default().to_string()
                }
                _ => double,
            }
        };
        number.replace_all(&found[0], shortest).into_owned()
    };
    constant.replace_all(text, shorten).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ways_of_printing_one_thing_become_equal() {
        for (kind, older, newer, is_same) in [
            ("DEFAULT", "'0.100000001'::real", "'0.1'::real", true),
            ("DEFAULT", "'0.100000001'::double precision", "'0.1'::double precision", false),
            (
                "DEFAULT",
                "'(0.100000000000000006,9.99999999999999955e-08)'::point",
                "'(0.1,1e-07)'::point",
                true,
            ),
            ("DEFAULT", "'0.10'::text", "'0.1'::text", false),
            ("constraint", "CHECK (f('0.10'))", "CHECK (f('0.1'))", false),
            (
                "table",
                "FROM ('0.100000001') TO ('0.123456788999999997')",
                "FROM ('0.1') TO ('0.123456789')",
                true,
            ),
            ("table", "IN ('123456789')", "IN ('123456788')", false),
            (
                "function",
                "PROCEDURE p(a int, b int)\nx",
                "PROCEDURE p(IN a int, IN b int)\nx",
                true,
            ),
            ("function", "PROCEDURE p()\n(IN a", "PROCEDURE p()\n(a", false),
            ("trigger", "ROW EXECUTE PROCEDURE f()", "ROW EXECUTE FUNCTION f()", true),
        ] {
            assert_eq!(
                as_newer_versions_print(kind, older) == as_newer_versions_print(kind, newer),
                is_same,
                "{older}"
            );
        }
    }
}
