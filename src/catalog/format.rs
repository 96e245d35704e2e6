//! The two kinds of stream. All that differs between them is decided here, and read from their [`Traits`].
//!
//! `apply/raw` turns a raw stream's statements into pgoutput's changes, and `publisher/raw` asks for what it leaves out.
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Pgoutput,
    Raw,
}

pub struct Traits {
    pub name: &'static str,
    pub default_plugin: &'static str,
    /// It has the tables of publications, which the publisher's catalog lists. Otherwise it has every relation.
    pub has_publications: bool,
    /// It announces each table, with its OID, its columns' types and its unique key. Otherwise each change is a
    /// statement, which names the columns that it has values for.
    pub announces_tables: bool,
    /// It may have the values of generated columns. They serve to find rows, and are computed again here.
    pub sends_generated: bool,
}

impl Format {
    #[inline]
    pub fn traits(self) -> &'static Traits {
        match self {
            Format::Pgoutput => &Traits {
                name: "pgoutput",
                default_plugin: "pgoutput",
                has_publications: true,
                announces_tables: true,
                sends_generated: false,
            },
            Format::Raw => &Traits {
                name: "raw",
                default_plugin: "pg_receiver",
                has_publications: false,
                announces_tables: false,
                sends_generated: true,
            },
        }
    }
}
