//! Gives the old server this one's large objects.
use super::writer::Writer;
use crate::database::large_objects::{CHUNK, Destination, LISTED, LargeObject, by_oid, oids};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::quoted;
use std::collections::HashSet;

pub struct There<'a> {
    pub writer: &'a mut Writer,
    pub apart: &'a HashSet<u32>,
}

impl Destination for There<'_> {
    fn remove_others(&mut self, after: u32, until: u32, kept: Vec<u32>) -> Result {
        let sql = "SELECT count(lo_unlink(oid)) FROM (SELECT oid FROM pg_largeobject_metadata WHERE oid > $1::oid AND oid <= $2::oid
            EXCEPT SELECT unnest($3::oid[] || $4::oid[])) gone";
        self.writer.connection.query(sql, &[&after, &until, &kept, &Vec::from_iter(self.apart)]).map(drop)
    }

    fn take(&mut self, here: &mut Connection, wanted: &[LargeObject]) -> Result<Vec<(u32, Error)>> {
        let present = by_oid(self.writer.connection.query(LISTED, &[&0, &oids(wanted)])?)?;
        let differs = |object: &&LargeObject| !present.get(&object.oid).is_some_and(|there| there.is_like(object));
        let mut left = Vec::new();
        for object in wanted.iter().filter(|object| !self.apart.contains(&object.oid)).filter(differs) {
            match self.writer.transaction(|writer| make(writer, here, object)) {
                Err(error) if error.kind != Kind::Publisher || error.passes_by_itself() => return Err(error),
                outcome => left.extend(outcome.err().map(|error| (object.oid, error))),
            }
        }
        Ok(left)
    }
}

fn make(writer: &mut Writer, here: &mut Connection, object: &LargeObject) -> Result {
    let oid = object.oid;
    writer.run(&[format!(
        "SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = {oid}; SELECT lo_create({oid})"
    )])?;
    for offset in (0_usize..).step_by(CHUNK) {
        let chunk = here.one("SELECT lo_get($1::oid, $2::bigint, $3::integer)", &[&oid, &offset, &CHUNK])?;
        writer.connection.query("SELECT lo_put($1::oid, $2::bigint, $3::bytea)", &[&oid, &offset, &chunk.text()])?;
        if chunk.text().len() < "\\x".len() + 2 * CHUNK {
            break;
        }
    }
    writer.run(&[format!("ALTER LARGE OBJECT {oid} OWNER TO {}", quoted(&object.owner))])?;
    writer.run(&object.statements.0)
}
