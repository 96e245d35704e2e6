//! A row of a query's result, from either server, and the parameters of a query. Both are text.
use crate::error::{Error, Kind, Result};
use pgrx::pg_sys::Oid;
use serde::de::DeserializeOwned;
use std::str::FromStr;
use stream::Lsn;

#[derive(Clone, Debug, Default)]
pub struct Row(pub Vec<Option<String>>);

impl Row {
    pub fn get(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// Empty for NULL.
    pub fn text(&self, column: usize) -> &str {
        self.get(column).unwrap_or_default()
    }

    pub fn flag(&self, column: usize) -> bool {
        self.get(column) == Some("t")
    }

    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        let text = self.text(column);
        text.parse().map_err(|_| Error::new(Kind::Protocol, format!("unexpected value \"{text}\" in a query's result")))
    }

    pub fn oid(&self, column: usize) -> Result<Oid> {
        self.parse::<u32>(column).map(Oid::from)
    }

    /// [`Lsn::NONE`] for NULL.
    pub fn lsn(&self, column: usize) -> Result<Lsn> {
        self.get(column).map_or(Ok(Lsn::NONE), |_| self.parse(column))
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        Ok(serde_json::from_str(self.get(column).unwrap_or("null"))?)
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

impl Param for Oid {
    fn to_text(&self) -> Option<String> {
        self.to_u32().to_text()
    }
}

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
