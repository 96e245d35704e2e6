//! The server's own kinds of value, in the rows and parameters of queries.
use super::Oid;
use super::erase::Place;
use super::role::Ownership;
use super::text::Name;
use crate::error::Result;
use crate::row::{Field, Param, Record, Row, parse, record};

impl Field for Oid {
    fn read(text: Option<String>) -> Result<Oid> {
        parse::<u32>(text).map(Oid::from)
    }
}

impl Field for Place {
    fn read(text: Option<String>) -> Result<Place> {
        parse(text)
    }
}

impl Record for Name {
    fn read(row: Row) -> Result<Name> {
        record! { struct Qualified { schema: String, name: String } }
        row.read().map(|Qualified { schema, name }| Name { schema, name })
    }
}

impl Record for Ownership {
    fn read(row: Row) -> Result<Ownership> {
        record! { struct Both { role: Oid, schema: Oid } }
        row.read().map(|Both { role, schema }| Ownership { role, schema })
    }
}

impl Param for Oid {
    fn to_text(&self) -> Option<String> {
        self.to_u32().to_text()
    }
}
