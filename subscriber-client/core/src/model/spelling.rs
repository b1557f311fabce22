//! Finding the name that a user has meant to type.

/// The one of `known` that differs from `typed` the least, if that is no more than letter case and a slip of the finger.
pub fn nearest<'a>(typed: &str, known: &'a [String]) -> Option<&'a String> {
    let distance =
        |name: &String| strsim::damerau_levenshtein(&typed.to_lowercase(), &name.to_lowercase());
    let most = (typed.chars().count() / 3).min(2);
    known.iter().filter(|name| distance(name) <= most).min_by_key(|name| distance(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_name_is_offered() {
        let known = ["Sales", "sale", "audit", "a"].map(String::from);
        for (typed, expected) in [
            ("SALES", Some("Sales")),
            ("adit", Some("audit")),
            ("auidt", Some("audit")),
            ("b", None),
            ("orders", None),
        ] {
            assert_eq!(nearest(typed, &known).map(String::as_str), expected, "{typed}");
        }
    }
}
