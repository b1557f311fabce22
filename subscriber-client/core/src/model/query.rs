//! Statements with bound parameters.

use std::borrow::Cow;

use pgmi_wire::Lsn;
use serde::Serialize;

use super::oid::{SourceOid, TargetOid};
use super::sql;

/// With parameters it is one statement. Without any, it may be several.
#[derive(Clone)]
pub struct Query<'a> {
    pub text: Cow<'a, str>,
    /// In text form, with `None` for NULL.
    pub parameters: Vec<Option<String>>,
}

/// `bind!("SELECT $1", value)` makes a `Query`.
#[macro_export]
macro_rules! bind {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::model::query::Query {
            text: std::borrow::Cow::from($text),
            parameters: vec![$($crate::model::query::ToSql::to_sql(&$value)),*],
        }
    };
}

impl Query<'_> {
    /// Makes it return all its rows as one JSON array of objects.
    pub fn rows_as_json(self) -> Self {
        let text =
            format!("SELECT coalesce(pg_catalog.json_agg(q), '[]') FROM ({}) AS q", self.text);
        Self { text: text.into(), ..self }
    }

    /// Makes it return its one column as one JSON array.
    pub fn column_as_json(self) -> Self {
        let text =
            format!("SELECT coalesce(pg_catalog.json_agg(v), '[]') FROM ({}) AS q (v)", self.text);
        Self { text: text.into(), ..self }
    }
}

impl<'a> From<&'a str> for Query<'a> {
    fn from(text: &'a str) -> Self {
        Self { text: text.into(), parameters: Vec::new() }
    }
}

impl<'a> From<&'a String> for Query<'a> {
    fn from(text: &'a String) -> Self {
        text.as_str().into()
    }
}

pub trait ToSql {
    fn to_sql(&self) -> Option<String>;
}

macro_rules! displayed {
    ($($kind:ty),*) => {$(
        impl ToSql for $kind {
            fn to_sql(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}
displayed!(str, String, bool, i32, i64, i128, u32, u64, usize, Lsn, SourceOid, TargetOid);

impl<T: ToSql + ?Sized> ToSql for &T {
    fn to_sql(&self) -> Option<String> {
        (**self).to_sql()
    }
}

impl<T: ToSql> ToSql for Option<T> {
    fn to_sql(&self) -> Option<String> {
        self.as_ref()?.to_sql()
    }
}

impl<T: ToSql> ToSql for [T] {
    fn to_sql(&self) -> Option<String> {
        let quote =
            |text: String| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
        let elements = self.iter().map(|element| element.to_sql().map_or("NULL".to_owned(), quote));
        Some(format!("{{{}}}", sql::join(elements, ",")))
    }
}

impl<T: ToSql> ToSql for Vec<T> {
    fn to_sql(&self) -> Option<String> {
        self.as_slice().to_sql()
    }
}

/// A parameter of type json or jsonb.
pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self) -> Option<String> {
        serde_json::to_string(&self.0).ok()
    }
}

#[cfg(test)]
mod tests {

    #[test]
    fn the_elements_of_an_array_stay_data() {
        let query = bind!("", vec![Some(r#"a,"b\"#), Some("NULL"), None], None::<u32>);
        assert_eq!(query.parameters, [Some(r#"{"a,\"b\\","NULL",NULL}"#.to_owned()), None]);
    }
}
