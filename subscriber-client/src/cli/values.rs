//! Reading the values of flags as people type them: in any letter case, and with spaces around them.

use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use pgmi_core::model::options::{LeftBehind, Until};
use pgmi_core::model::pattern::NamePattern;

/// pg_basebackup has the same lower limit.
const MIN_RATE: u64 = 32 << 10;

fn cleaned(text: &str) -> String {
    text.trim().to_lowercase()
}

/// Takes one of a list of words.
#[derive(Clone)]
pub struct Word(PossibleValuesParser);

impl Word {
    pub fn of(words: impl IntoIterator<Item = impl Into<PossibleValue>>) -> Self {
        Self(PossibleValuesParser::new(words))
    }
}

impl TypedValueParser for Word {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        self.0.parse_ref(command, argument, cleaned(&value.to_string_lossy()).as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

pub fn choice<T: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = T> {
    let words = T::value_variants().iter().filter_map(T::to_possible_value);
    Word::of(words).try_map(|word| T::from_str(&word, false))
}

/// A slot's name has no capitals, so they are folded as in SQL.
pub fn slot_name(text: &str) -> Result<String, &'static str> {
    let name = cleaned(text);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if (1..=63).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(name);
    }
    Err("a slot's name has 1 to 63 letters, digits and underscores")
}

pub fn left_behind(text: &str) -> Result<LeftBehind, &'static str> {
    let name = cleaned(text).replace(['_', ' '], "-");
    let kinds = [LeftBehind::LargeObjects, LeftBehind::Unlogged, LeftBehind::Unpublished];
    kinds
        .into_iter()
        .find(|kind| kind.to_string() == name)
        .ok_or("the kinds are large-objects, unlogged and unpublished")
}

/// Takes a pattern of at most this many names.
pub fn pattern(parts: usize) -> impl Fn(&str) -> Result<NamePattern, String> + Clone {
    move |text| match text.parse::<NamePattern>()? {
        pattern if pattern.part(parts).is_some() => {
            Err("it has too many dots; put a name that has one into double quotes".into())
        }
        pattern => Ok(pattern),
    }
}

pub fn until(text: &str) -> Result<Until, String> {
    match cleaned(text).as_str() {
        "now" => Ok(Until::Now),
        lsn => lsn.parse().map(Until::Lsn).map_err(|error| format!("give now or an LSN; {error}")),
    }
}

/// The library would take a capital M for months.
pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&cleaned(text))
}

/// Its units count in powers of 1024, as PostgreSQL's do.
pub fn rate(text: &str) -> Result<u64, &'static str> {
    const FORM: &str = "give the bytes a second, as in 500k, 20M or 1G";
    let text = cleaned(text);
    let text = text.strip_suffix("/s").unwrap_or(&text);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        _ => return Err(FORM),
    };
    let bytes = number.trim().parse::<f64>().map_err(|_| FORM)? * 1024_f64.powi(power);
    if bytes < MIN_RATE as f64 {
        return Err("the lowest rate is 32k, and a number with no unit counts bytes");
    }
    Ok(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_takes_the_usual_units_and_no_bits() {
        for (text, expected) in [
            ("20M", Some(20 << 20)),
            (" 20 mb/s\r", Some(20 << 20)),
            ("1.5GiB", Some(3 << 29)),
            ("32k", Some(32 << 10)),
            ("2000000", Some(2_000_000)),
            ("1000", None),
            ("-5M", None),
            ("100Mbit", None),
            ("100Mbps", None),
            ("nan", None),
            ("", None),
        ] {
            assert_eq!(rate(text).ok(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_time_is_the_same_in_any_letter_case() {
        for (text, seconds) in [("5M", 300), ("5m", 300), (" 5 MIN ", 300), ("1H 30S", 3630)] {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)), "{text:?}");
        }
    }
}
