//! What one statement returned, and reading its rows into types.

use std::str::FromStr;

use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};

use crate::model::error::{Error, Result};

#[derive(Default)]
pub struct Reply {
    pub rows: u64,
    pub(super) columns: Vec<String>,
    /// Row after row, in text form.
    pub(super) values: Vec<Option<String>>,
}

impl Reply {
    /// A value of the first row. NULL reads as the empty string.
    pub fn get<T: FromStr>(&self, column: usize) -> Result<T> {
        let first = self.values.get(..self.columns.len()).unwrap_or_default();
        let parsed = first.get(column).and_then(|text| text.as_deref().unwrap_or("").parse().ok());
        parsed.ok_or_else(|| Error::unexpected(format!("{first:?}")))
    }

    /// The rows of a query that returns them as one JSON value.
    pub fn json<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let text = self.values.first().and_then(Option::as_deref);
        serde_json::from_str(text.unwrap_or("")).map_err(Error::unexpected)
    }

    /// Each row as a struct with its columns' names. A list or a struct in it comes from a JSON column.
    /// For many rows this costs the server much less than `json`.
    pub fn records<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let record = |row: &[Option<String>]| {
            let fields = row.iter().map(|value| Field(value.as_deref()));
            T::deserialize(MapDeserializer::new(
                self.columns.iter().map(String::as_str).zip(fields),
            ))
        };
        let rows = self.values.chunks(self.columns.len().max(1));
        rows.map(record).collect::<Parsed<_>>().map_err(Error::unexpected)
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
        let reply = Reply {
            rows: 2,
            columns: ["name", "number", "is_set", "list", "unread"].map(String::from).into(),
            values: values.as_flattened().iter().map(|value| value.map(String::from)).collect(),
        };
        let expected = [
            Row { name: "null".into(), number: -3, is_set: true, list: Some(vec![1, 2]) },
            Row { name: "\"7".into(), number: 0, is_set: false, list: None },
        ];
        assert_eq!(reply.records::<Row>().unwrap(), expected);
    }
}
