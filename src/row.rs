//! A row of a query's result, from either server, and the parameters of a query. Both are text.
use crate::error::{Error, Kind, Result};
use serde::de::DeserializeOwned;
use std::str::FromStr;
use stream::Lsn;

#[derive(Clone, Debug, Default)]
pub struct Row(pub Vec<Option<String>>);

/// A struct with a field for each column of a query, in their order. [`record!`] declares one.
pub trait Record: Sized {
    fn read(row: Row) -> Result<Self>;
}

macro_rules! record {
    ($(#[$meta:meta])* $visible:vis struct $name:ident { $($(#[$about:meta])* $shown:vis $field:ident: $type:ty),* $(,)? }) => {
        $(#[$meta])* $visible struct $name { $($(#[$about])* $shown $field: $type),* }

        impl $crate::row::Record for $name {
            fn read(row: $crate::row::Row) -> $crate::error::Result<$name> {
                let mut values = row.0.into_iter();
                Ok($name { $($field: $crate::row::Field::read(values.next().flatten())?),* })
            }
        }
    };
}
pub(crate) use record;

/// What a column or an argument can be read as. NULL is an empty string, false, or [`Lsn::NONE`].
pub trait Field: Sized {
    fn read(text: Option<String>) -> Result<Self>;
}

pub fn parse<T: FromStr>(text: Option<String>) -> Result<T> {
    let text = text.unwrap_or_default();
    text.parse().map_err(|_| Error::new(Kind::Protocol, format!("unexpected value \"{text}\" in a query's result")))
}

macro_rules! fields {
    ($($($type:ty),+ => $read:expr;)*) => {$($(
        impl Field for $type {
            fn read(text: Option<String>) -> Result<$type> {
                let read: fn(Option<String>) -> Result<$type> = $read;
                read(text)
            }
        }
    )+)*};
}
fields! {
    i32, i64, i128, u16, u32, u64, usize, f64 => parse;
    String => |text| Ok(text.unwrap_or_default());
    bool => |text| Ok(text.as_deref() == Some("t"));
    Lsn => |text| if text.is_some() { parse(text) } else { Ok(Lsn::NONE) };
}

impl<T: Field> Field for Option<T> {
    fn read(text: Option<String>) -> Result<Option<T>> {
        text.map(|text| T::read(Some(text))).transpose()
    }
}

pub struct Json<T>(pub T);

impl<T: DeserializeOwned> Field for Json<T> {
    fn read(text: Option<String>) -> Result<Json<T>> {
        Ok(Json(serde_json::from_str(text.as_deref().unwrap_or("null"))?))
    }
}

pub fn records<T: Record>(rows: Vec<Row>) -> Result<Vec<T>> {
    rows.into_iter().map(T::read).collect()
}

/// All but `of`, `read` and `found` are for a row of one column.
impl Row {
    pub fn of(values: Params<'_>) -> Row {
        Row(values.iter().map(|value| value.to_text()).collect())
    }

    pub fn read<T: Record>(self) -> Result<T> {
        T::read(self)
    }

    /// `None` for what [`first`] gives in place of a row.
    pub fn found<T: Record>(self) -> Result<Option<T>> {
        if self.0.is_empty() { Ok(None) } else { self.read().map(Some) }
    }

    pub fn get(&self) -> Option<&str> {
        self.0.first()?.as_deref()
    }

    pub fn text(&self) -> &str {
        self.get().unwrap_or_default()
    }

    pub fn flag(&self) -> bool {
        self.get() == Some("t")
    }

    pub fn value<T: Field>(&self) -> Result<T> {
        T::read(self.get().map(str::to_owned))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(self.get().unwrap_or("null"))?)
    }
}

/// The first row; one of NULLs if there is none.
pub fn first(rows: Vec<Row>) -> Row {
    rows.into_iter().next().unwrap_or_default()
}

pub trait Param {
    fn to_text(&self) -> Option<String>;
}

pub type Params<'a> = &'a [&'a dyn Param];

macro_rules! displayed {
    ($($type:ty),*) => {$(
        impl Param for $type {
            fn to_text(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}
displayed!(str, String, bool, i32, i64, u32, u64, usize, f64, Lsn, serde_json::Value);

impl<T: Param + ?Sized> Param for &T {
    fn to_text(&self) -> Option<String> {
        (**self).to_text()
    }
}

impl<T: Param> Param for Option<T> {
    fn to_text(&self) -> Option<String> {
        self.as_ref()?.to_text()
    }
}

/// An array literal.
impl<T: Param> Param for Vec<T> {
    fn to_text(&self) -> Option<String> {
        let quote = |text: String| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
        Some(format!("{{{}}}", list(self, |item| item.to_text().map_or("NULL".into(), quote))))
    }
}

/// Items separated by commas.
pub fn list<T>(items: impl IntoIterator<Item = T>, show: impl FnMut(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(", ")
}

/// A `bytea` literal.
pub fn bytea(bytes: &[u8]) -> String {
    format!("\\x{}", hex::encode(bytes))
}
