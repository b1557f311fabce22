//! What one statement returned, and reading its rows into types.

use std::ops::Range;
use std::str::FromStr;

use pgmi_core::model::error::{Error, Result};
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};

#[derive(Default)]
pub struct Reply {
    pub rows: u64,
    columns: Vec<String>,
    /// All values in text form, row after row. A catalog query can have very many short ones.
    text: String,
    /// Where each is in `text`, with `None` for NULL.
    values: Vec<Option<Range<usize>>>,
}

impl Reply {
    pub(super) fn new(
        rows: u64,
        columns: Vec<String>,
        values: impl Iterator<Item = Option<impl AsRef<str>>>,
    ) -> Self {
        let mut text = String::new();
        let mut append = |value: &str| {
            text.push_str(value);
            text.len() - value.len()..text.len()
        };
        let values = values.map(|value| value.map(|value| append(value.as_ref()))).collect();
        Self { rows, columns, text, values }
    }

    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    pub(super) fn each_row(&self) -> impl Iterator<Item = impl Iterator<Item = Option<&str>>> {
        let rows = self.values.chunks(self.columns.len().max(1));
        rows.map(|row| row.iter().map(|range| self.text.get(range.clone()?)))
    }

    /// A value of the first row. NULL reads as the empty string.
    pub fn get<T: FromStr>(&self, column: usize) -> Result<T> {
        let first: Vec<Option<&str>> = self.each_row().take(1).flatten().collect();
        let parsed = first.get(column).and_then(|text| text.unwrap_or("").parse().ok());
        parsed.ok_or_else(|| Error::unexpected(format!("{first:?}")))
    }

    /// The values of a query whose one column is boolean.
    pub fn flags(&self) -> impl Iterator<Item = bool> {
        self.each_row().flatten().map(|value| value == Some("t"))
    }

    /// The rows of a query that returns them as one JSON value.
    pub fn json<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let text = self.each_row().flatten().next().flatten();
        serde_json::from_str(text.unwrap_or("")).map_err(Error::unexpected)
    }

    /// Each row as a struct with its columns' names. A list or a struct in it comes from a JSON column.
    /// For many rows this costs the server much less than `json`.
    pub fn records<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let records = self.each_row().map(|row| {
            let fields = self.columns.iter().map(String::as_str).zip(row.map(Field));
            T::deserialize(MapDeserializer::new(fields))
        });
        records.collect::<Parsed<_>>().map_err(Error::unexpected)
    }
}

type Parsed<T> = serde_json::Result<T>;

/// One value of a row.
struct Field<'a>(Option<&'a str>);

impl<'de> IntoDeserializer<'de, serde_json::Error> for Field<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = serde_json::Error;

    /// PostgreSQL prints numbers as JSON has them.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        serde_json::Deserializer::from_str(self.0.unwrap_or("null")).deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        visitor.visit_bool(self.0 == Some("t"))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        visitor.visit_str(self.0.unwrap_or(""))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        if self.0.is_some() { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Parsed<V::Value> {
        visitor.visit_enum(self.0.unwrap_or("").into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct
        seq tuple tuple_struct map struct identifier
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn each_column_is_read_as_its_fields_type() {
        #[derive(Debug, PartialEq, Deserialize)]
        struct Row {
            name: String,
            number: i16,
            is_set: bool,
            list: Option<Vec<u32>>,
        }
        let values = [
            [Some("null"), Some("-3"), Some("t"), Some("[1, 2]"), Some("{")],
            [Some("\"7"), Some("0"), Some("f"), None, None],
        ];
        let columns = ["name", "number", "is_set", "list", "unread"].map(String::from).into();
        let reply = Reply::new(2, columns, values.into_iter().flatten());
        let expected = [
            Row { name: "null".into(), number: -3, is_set: true, list: Some(vec![1, 2]) },
            Row { name: "\"7".into(), number: 0, is_set: false, list: None },
        ];
        assert_eq!(reply.records::<Row>().unwrap(), expected);
    }
}
