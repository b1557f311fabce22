use crate::cursor::{Cursor, Put};
use crate::error::{Error, Result};
use crate::limits::COLUMNS;

/// One shape of a published table. A table whose shape changes is described again.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Relation {
    /// The table's OID on the source.
    pub oid: u32,
    /// The name of the table's schema.
    pub schema: String,
    /// The table's name.
    pub name: String,
    /// How updates and deletes name their row.
    pub identity: Identity,
    /// Whether values are in their types' text form, and not in the binary form.
    pub text: bool,
    /// The published columns, in the order of a row's cells.
    pub columns: Vec<Column>,
}

/// A published column.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Column {
    /// The column's name.
    pub name: String,
    /// The type as SQL writes it, such as `numeric(15,2)`.
    pub type_name: String,
    /// Equal for two types that share a binary form. Empty for a type with no portable one.
    pub type_shape: String,
    /// How the codecs see the values.
    pub layout: Layout,
    /// Whether the column is part of the replica identity.
    pub key: bool,
}

/// A table's replica identity.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Identity {
    /// None: the table has only inserts.
    #[default]
    Nothing = 0,
    /// The columns of a unique index.
    Key = 1,
    /// All columns. Several rows may be equal, and a change touches one of them.
    Full = 2,
}

/// The structure of a column's values, which selects its codecs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Any bytes.
    #[default]
    Bytes = 0,
    /// A one-byte integer or boolean.
    Int8 = 1,
    /// A two-byte integer.
    Int16 = 2,
    /// A four-byte integer or date.
    Int32 = 3,
    /// An eight-byte integer, time or timestamp.
    Int64 = 4,
    /// A `real`.
    Float32 = 5,
    /// A `double precision`.
    Float64 = 6,
    /// A `numeric`.
    Numeric = 7,
    /// A `uuid`.
    Uuid = 8,
    /// An `interval`.
    Interval = 9,
}

impl Layout {
    const ALL: [Self; 10] = [
        Self::Bytes,
        Self::Int8,
        Self::Int16,
        Self::Int32,
        Self::Int64,
        Self::Float32,
        Self::Float64,
        Self::Numeric,
        Self::Uuid,
        Self::Interval,
    ];

    pub(crate) fn read(input: &mut Cursor) -> Result<Self> {
        let layout = Self::ALL.get(usize::from(input.byte()?));
        layout.copied().ok_or(Error::Corrupt("unknown column layout"))
    }

    /// For values in the binary form of a type with this [`Column::type_shape`].
    #[doc(hidden)]
    pub fn of_shape(shape: &str) -> Self {
        match shape {
            "bool" | "char" => Self::Int8,
            "int2" => Self::Int16,
            "int4" | "oid" | "date" => Self::Int32,
            "int8" | "time" | "timestamp" | "timestamptz" | "money" | "pg_lsn" => Self::Int64,
            "float4" => Self::Float32,
            "float8" => Self::Float64,
            "numeric" => Self::Numeric,
            "uuid" => Self::Uuid,
            "interval" => Self::Interval,
            _ => Self::Bytes,
        }
    }

    /// The bytes of one value, for the layouts that are held as integers.
    pub(crate) fn int_width(self) -> Option<usize> {
        match self {
            Self::Int8 => Some(1),
            Self::Int16 => Some(2),
            Self::Int32 | Self::Float32 => Some(4),
            Self::Int64 | Self::Float64 => Some(8),
            Self::Bytes | Self::Numeric | Self::Uuid | Self::Interval => None,
        }
    }
}

impl Relation {
    /// The columns of the replica identity, in order.
    pub fn key_columns(&self) -> impl Iterator<Item = &Column> + Clone {
        self.columns.iter().filter(|column| column.key)
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.put_uint(self.oid.into());
        out.put_bytes(self.schema.as_bytes());
        out.put_bytes(self.name.as_bytes());
        out.extend([self.identity as u8, self.text.into()]);
        out.put_count(self.columns.len());
        for column in &self.columns {
            out.put_bytes(column.name.as_bytes());
            out.put_bytes(column.type_name.as_bytes());
            out.put_bytes(column.type_shape.as_bytes());
            out.extend([column.layout as u8, column.key.into()]);
        }
    }

    pub(crate) fn read(input: &mut Cursor) -> Result<Self> {
        let (oid, schema, name) = (input.id()?, input.text()?, input.text()?);
        let identity = *[Identity::Nothing, Identity::Key, Identity::Full]
            .get(usize::from(input.byte()?))
            .ok_or(Error::Corrupt("unknown replica identity"))?;
        let text = input.flag()?;
        let columns = (0..input.count("columns", COLUMNS)?)
            .map(|_| {
                Ok(Column {
                    name: input.text()?,
                    type_name: input.text()?,
                    type_shape: input.text()?,
                    layout: Layout::read(input)?,
                    key: input.flag()?,
                })
            })
            .collect::<Result<_>>()?;
        Ok(Self { oid, schema, name, identity, text, columns })
    }
}
