//! What would make the publisher's table equal to this side's, for the way back.
use super::rewrite::{in_groups, keep, local_columns};
use super::{Comparison, Difference, Place};
use crate::error::Result;
use crate::pg::text::{literal, quoted};
use crate::publisher::Reader;
use crate::row::{Param, list};
use stream::spool::Spool;

/// A statement is sent once it is this long.
const STATEMENT_BYTES: usize = 1 << 20;

impl Comparison<'_> {
    /// Hands `run` the statements. All deletes come first, so that no unique value is ever held twice.
    pub fn reverse(mut self, reader: &mut Reader, run: &mut dyn FnMut(String) -> Result) -> Result {
        self.carried = local_columns(self.state, &[])?;
        let mut deletes = Spool::default();
        let mut inserts = Spool::default();
        self.run(reader, &mut |Difference { here, there }| {
            there.map_or(Ok(()), |there| keep(&mut deletes, &there.place, 1))?;
            here.map_or(Ok(()), |here| keep(&mut inserts, &here.carried, 1))
        })?;
        let table = self.table.name.quoted();
        in_groups(deletes, |places: Vec<Place>| {
            let ctids = Vec::from_iter(places.iter().map(|place| &place.ctid)).to_text().unwrap_or_default();
            run(format!("DELETE FROM ONLY {table} WHERE ctid = ANY ({}::pg_catalog.tid[])", literal(&ctids)))
        })?;
        let insert = format!(
            "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE VALUES ",
            list(&self.carried, |name| quoted(name))
        );
        in_groups(inserts, |rows: Vec<Vec<Option<String>>>| {
            let mut values = String::new();
            for (at, row) in rows.iter().enumerate() {
                values += &format!("({}),", list(row, |value| value.as_deref().map_or("NULL".into(), literal)));
                if values.len() >= STATEMENT_BYTES || at + 1 == rows.len() {
                    run(format!("{insert}{}", std::mem::take(&mut values).trim_end_matches(',')))?;
                }
            }
            Ok(())
        })
    }
}
