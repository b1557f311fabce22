//! Columns whose type on the target may round or cut a value of the source.
//!
//! Such a value is compared in a type that holds both forms of it: before it is written, and by `verify`.
//! The expressions here need pgmi's fixed settings, and are safe under any `search_path`.

use super::table::TargetColumn;
use crate::model::sql::literal;

/// Their input functions take some values of other types, and drop a part. The others refuse what they cannot hold.
const LOSSY: [&str; 11] = [
    "float4",
    "float8",
    "money",
    "date",
    "time",
    "timetz",
    "timestamp",
    "timestamptz",
    "name",
    "char",
    "bpchar",
];

/// The type in which both values are compared.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Common {
    Text,
    /// The source pads its values with spaces, which do not count.
    PaddedText,
    Numeric,
    Timestamp,
    TimestampRange,
    Time,
    Interval,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Conversion {
    common: Common,
    is_array: bool,
    /// The two types' shapes, or their elements'.
    source: String,
    target: String,
}

impl Conversion {
    /// `None` if the target's column either holds a value of the source's type unchanged or refuses it.
    pub fn of(source_name: &str, source_shape: &str, target: &TargetColumn) -> Option<Self> {
        let kind = &target.type_info;
        let has_modifier =
            target.stored_type() != kind.base.name || kind.modifiers.iter().any(Option::is_some);
        let is_alike =
            source_name == target.type_name && (source_shape.is_empty() || !kind.is_portable);
        if is_alike || !has_modifier && !kind.contains_any_of(&LOSSY) {
            return None;
        }
        let target_shape = kind.parts.join(" ");
        if source_shape == target_shape {
            let is_narrower = source_name != target.type_name
                && has_modifier
                && (target.stored_type() == kind.base.name
                    || is_narrower(source_name, target.stored_type()));
            if !is_narrower {
                return None;
            }
        }
        Some(Self::between(source_shape, &target_shape))
    }

    fn between(source_shape: &str, target_shape: &str) -> Self {
        let element = |shape: &str| shape.strip_prefix("array ").unwrap_or(shape).to_owned();
        let source = element(source_shape);
        let target = element(target_shape);
        let common = match target.as_str() {
            "numeric" | "float4" | "float8" | "money" => Common::Numeric,
            "date" | "timestamp" | "timestamptz" => Common::Timestamp,
            "range date" | "range timestamp" | "range timestamptz" => Common::TimestampRange,
            "time" | "timetz" if !source.starts_with("timestamp") => Common::Time,
            "interval" => Common::Interval,
            _ if source == "bpchar" => Common::PaddedText,
            _ => Common::Text,
        };
        Self { common, is_array: target_shape.starts_with("array "), source, target }
    }

    /// Whether the values have to come as text. A string's binary form is its text.
    pub fn needs_text(&self) -> bool {
        self.is_array || !matches!(self.source.as_str(), "text" | "varchar" | "bpchar")
    }

    /// Whether a value with no time zone gets that of the target.
    pub fn adds_zone(&self) -> bool {
        has_zone(&self.target) && !has_zone(&self.source)
    }

    /// What the source's value, given as text, is compared as. `zone` is the target's time zone.
    pub fn of_sent(&self, text: &str, zone: &str) -> String {
        let value = if self.is_array { format!("({text})::text[]") } else { text.to_owned() };
        let in_zone = |value: String| {
            format!("pg_catalog.timezone({}::text, {value}::timestamp)", literal(zone))
        };
        let is_number =
            ["int", "numeric", "float"].iter().any(|name| self.source.starts_with(name));
        self.each(&value, |text| match self.common {
            Common::Numeric if self.source == "money" || self.target == "money" && !is_number => {
                format!("{text}::money")
            }
            // A string may name a zone of its own after the time.
            Common::Timestamp if self.adds_zone() => format!(
                r"(CASE WHEN {text} ~* ':\d\d.*([+-]\d|z$|utc|gmt|[a-z]/[a-z])'::text THEN {text}::timestamptz ELSE {} END)",
                in_zone(text.to_owned())
            ),
            Common::TimestampRange if self.adds_zone() => format!(
                "(SELECT CASE WHEN pg_catalog.isempty(r) THEN 'empty' WHEN r IS NOT NULL THEN pg_catalog.tstzrange({}, {}, \
                 pg_catalog.left(r::text, 1) || pg_catalog.right(r::text, 1)) END FROM (SELECT {text}::tsrange) AS sent (r))",
                in_zone("pg_catalog.lower(r)".to_owned()),
                in_zone("pg_catalog.upper(r)".to_owned())
            ),
            _ => text.to_owned(),
        })
    }

    /// What a value of the target's column is compared as.
    pub fn of_stored(&self, value: &str) -> String {
        // A float is the number that it prints as, which is also what the stream carries.
        self.each(value, |value| {
            if self.target == "money" { value.to_owned() } else { format!("{value}::text") }
        })
    }

    /// The text of the value, or of each of its elements, in the common type.
    fn each(&self, value: &str, prepare: impl Fn(&str) -> String) -> String {
        let text = |value: &str| {
            let value = prepare(value);
            match self.common {
                Common::Text => format!("{value}::text"),
                Common::PaddedText => format!("{value}::bpchar::text"),
                // A source before 13 has no `trim_scale`.
                Common::Numeric => format!(
                    r"pg_catalog.regexp_replace({value}::numeric::text, '\.0*$|(\.\d*[1-9])0+$'::text, '\1'::text)"
                ),
                Common::Timestamp => format!("{value}::timestamptz::text"),
                Common::TimestampRange => format!("{value}::tstzrange::text"),
                Common::Time if self.adds_zone() => format!("{value}::time::text"),
                Common::Time => format!("{value}::timetz::text"),
                Common::Interval => format!("{value}::interval::text"),
            }
        };
        if !self.is_array {
            return format!("({} COLLATE \"C\")", text(&format!("({value})")));
        }
        format!(
            "(ROW(pg_catalog.array_dims({value}), pg_catalog.num_nulls({value}), \
             ARRAY(SELECT {} FROM (SELECT pg_catalog.unnest({value})) AS elements (element)))::text COLLATE \"C\")",
            text("element")
        )
    }
}

fn has_zone(shape: &str) -> bool {
    shape.split(' ').any(|part| matches!(part, "timestamptz" | "timetz"))
}

/// For two names of one type, as `format_type` prints them: whether the target's may drop a part of a value.
pub fn is_narrower(source: &str, target: &str) -> bool {
    // The last number is a string's length, a number's scale or a time's precision.
    let limit = |name: &str| name.split_once(')')?.0.rsplit(['(', ',']).next()?.parse::<i32>().ok();
    match (limit(source), limit(target)) {
        _ if source == target => false,
        _ if target.starts_with("interval") => true,
        (Some(source), Some(target)) => target < source,
        (None, Some(6)) => !target.starts_with("time"),
        (_, target) => target.is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_smaller_length_scale_or_precision_is_narrower() {
        for (source, target, expected) in [
            ("numeric(12,4)", "numeric(12,2)", true),
            ("numeric(12,2)", "numeric(10,4)", false),
            ("numeric(12,0)", "numeric(12,-2)", true),
            ("numeric", "numeric(12,6)", true),
            ("numeric(12,2)", "numeric", false),
            ("character varying(9)[]", "character varying(5)[]", true),
            ("character varying(5)", "character varying(9)", false),
            ("timestamp without time zone", "timestamp(6) without time zone", false),
            ("timestamp without time zone", "timestamp(0) without time zone", true),
            ("interval", "interval day", true),
            ("public.price", "numeric(12,2)", true),
        ] {
            assert_eq!(is_narrower(source, target), expected, "{source} to {target}");
        }
    }
}
