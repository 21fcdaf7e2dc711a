//! The values that go into statements, and the rows that come out, alike on both backends.

use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Row as _, TypeInfo, ValueRef};
use tiphys_model::mail::LetterId;
use tiphys_model::{Epoch, Path, RunId, ShardId, SiteId, Slot, Time};

use crate::{Error, Result};

/// A parameter. NULL has a type too, because PostgreSQL prepares a statement for its first types.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Int(Option<i64>),
    Bool(Option<bool>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
    /// For `{in $n}`.
    Ints(Vec<i64>),
}

impl Value {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Text(Some(text)) => text.len(),
            Self::Bytes(Some(bytes)) => bytes.len(),
            _ => size_of::<i64>(),
        }
    }
}

/// What can be bound. `Option`s of these can too.
pub trait Param {
    const NULL: Value;
    fn value(self) -> Value;
}

impl<T: Param> Param for Option<T> {
    const NULL: Value = T::NULL;
    fn value(self) -> Value {
        self.map_or(T::NULL, T::value)
    }
}

macro_rules! params {
    ($($variant:ident: $type:ty => |$it:ident| $convert:expr;)*) => {$(
        impl Param for $type {
            const NULL: Value = Value::$variant(None);
            fn value(self) -> Value {
                let $it = self;
                Value::$variant(Some($convert))
            }
        }
    )*};
}

params! {
    Int: i64 => |it| it;
    Int: i32 => |it| it.into();
    Int: u32 => |it| it.into();
    Int: usize => |it| i64::try_from(it).unwrap_or(i64::MAX);
    Bool: bool => |it| it;
    Text: String => |it| it;
    Text: &String => |it| it.clone();
    Text: &str => |it| it.to_owned();
    Bytes: Vec<u8> => |it| it;
    Bytes: &[u8] => |it| it.to_vec();
    Bytes: &Path => |it| it.to_key();
}

#[derive(Clone, Debug)]
pub enum Cell {
    Null,
    Int(i64),
    Text(String),
    Bytes(Vec<u8>),
}

/// What can be read from a column. `Option`s of these can too.
pub trait Column: Sized {
    fn read(cell: &Cell) -> Option<Self>;
}

impl<T: Column> Column for Option<T> {
    fn read(cell: &Cell) -> Option<Self> {
        match cell {
            Cell::Null => Some(None),
            _ => T::read(cell).map(Some),
        }
    }
}

macro_rules! columns {
    ($($variant:ident: $type:ty => |$it:ident| $convert:expr;)*) => {$(
        impl Column for $type {
            fn read(cell: &Cell) -> Option<Self> {
                let Cell::$variant($it) = cell else { return None };
                $convert
            }
        }
    )*};
}

columns! {
    Int: i64 => |it| Some(*it);
    Int: u16 => |it| (*it).try_into().ok();
    Int: u32 => |it| (*it).try_into().ok();
    Int: u64 => |it| (*it).try_into().ok();
    Int: usize => |it| (*it).try_into().ok();
    Int: bool => |it| Some(*it != 0);
    Text: String => |it| Some(it.clone());
    Bytes: Vec<u8> => |it| Some(it.clone());
    Bytes: Path => |it| Path::from_key(it).ok();
}

macro_rules! ids {
    ($($id:ident),*) => {$(
        params! { Int: $id => |it| it.0.into(); }
        columns! { Int: $id => |it| Column::read(&Cell::Int(*it)).map($id); }
    )*};
}

ids!(RunId, ShardId, Slot, Epoch, SiteId, LetterId, Time);

/// Its columns are numbered from 0.
#[derive(Clone, Debug)]
pub struct Row(Vec<Cell>);

impl Row {
    pub fn get<T: Column>(&self, column: usize) -> Result<T> {
        let wrong = || Error::Data(format!("column {column} is no {}", std::any::type_name::<T>()));
        self.0.get(column).and_then(T::read).ok_or_else(wrong)
    }

    /// A record that was stored with [`crate::sql::json`].
    pub fn json<T: serde::de::DeserializeOwned>(&self, column: usize) -> Result<T> {
        let Some(Cell::Bytes(bytes)) = self.0.get(column) else {
            return Err(Error::Data(format!("column {column} holds no record")));
        };
        serde_json::from_slice(bytes)
            .or_else(|cause| crate::version1::upgrade(bytes).map_or(Err(cause), serde_json::from_value))
            .map_err(|cause| Error::Data(format!("unreadable {}: {cause}", std::any::type_name::<T>())))
    }

    pub(crate) fn bytes(&self) -> usize {
        let size = |cell: &Cell| match cell {
            Cell::Text(text) => text.len(),
            Cell::Bytes(bytes) => bytes.len(),
            Cell::Null | Cell::Int(_) => size_of::<i64>(),
        };
        self.0.iter().map(size).sum()
    }

    pub fn is_null(&self, column: usize) -> bool {
        matches!(self.0.get(column), Some(Cell::Null))
    }

    pub(crate) fn from_postgres(row: &PgRow) -> sqlx::Result<Self> {
        let cell = |index| {
            let raw = row.try_get_raw(index)?;
            Ok(match raw.type_info().name() {
                _ if raw.is_null() => Cell::Null,
                "VOID" => Cell::Null,
                "INT8" => Cell::Int(row.try_get(index)?),
                "INT4" => Cell::Int(row.try_get::<i32, _>(index)?.into()),
                "BOOL" => Cell::Int(row.try_get::<bool, _>(index)?.into()),
                "BYTEA" => Cell::Bytes(row.try_get(index)?),
                _ => Cell::Text(row.try_get(index)?),
            })
        };
        (0..row.len()).map(cell).collect::<sqlx::Result<_>>().map(Self)
    }

    pub(crate) fn from_sqlite(row: &SqliteRow) -> sqlx::Result<Self> {
        let cell = |index| {
            let raw = row.try_get_raw(index)?;
            Ok(match raw.type_info().name() {
                _ if raw.is_null() => Cell::Null,
                "INTEGER" | "BOOLEAN" => Cell::Int(row.try_get_unchecked(index)?),
                "BLOB" => Cell::Bytes(row.try_get_unchecked(index)?),
                _ => Cell::Text(row.try_get(index)?),
            })
        };
        (0..row.len()).map(cell).collect::<sqlx::Result<_>>().map(Self)
    }
}
