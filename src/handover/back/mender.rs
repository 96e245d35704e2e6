//! Brings the old server all that its subscription does not: in the background, and to the end for `switch_back`.
use super::large_objects::There;
use super::schema::{self, Left};
use super::tables::{self, Marks, Table};
use super::writer::Writer;
use super::{Apart, loopback, rows, subscriber};
use crate::catalog::moves::{Move, Part};
use crate::catalog::subscription::Subscription;
use crate::compare;
use crate::database::contents::{ROWS, Which};
use crate::database::{Finding, LargeObjects};
use crate::error::{Error, Result};
use crate::handover::fence::Fence;
use crate::handover::late;
use crate::handover::preparation::Version;
use crate::handover::sequences::{self, Toward};
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::{process, spi, xact};
use crate::publisher::{Publisher, Reader};
use crate::row::{Json, Row, list, record, records};
use crate::schema::sequences::Pair;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

/// What need not be done again while it holds.
#[derive(Default)]
pub struct Memory {
    versions: Option<[Version; 2]>,
    left: Left,
    /// By table, the version of its rows here that the old server has.
    rows: HashMap<u32, String>,
    large_objects: LargeObjects,
    sequences: Vec<Pair>,
    /// The version of the schema here that a pause has to find.
    proven: Version,
}

pub struct Mender {
    subscription: Rc<Subscription>,
    server: Publisher,
    deadline: Option<Instant>,
    here: Connection,
    writer: Option<Writer>,
    reader: Option<Reader>,
    apart: Apart,
    marks: Marks,
    has_new_marks: bool,
    memory: Memory,
}

impl Mender {
    pub fn open(
        subscription: &Rc<Subscription>,
        moving: &Move,
        deadline: Option<Instant>,
        memory: Memory,
    ) -> Result<Mender> {
        let server = Publisher::of(subscription)?.until(deadline);
        let apart = match moving.part(Part::Apart)? {
            Some(apart) => apart,
            None => Apart::of(subscription, &mut server.sql()?, None, &[])?,
        };
        Ok(Mender {
            subscription: Rc::clone(subscription),
            here: loopback(deadline)?,
            server,
            deadline,
            writer: None,
            reader: None,
            apart,
            marks: moving.part(Part::Marks)?.unwrap_or_default(),
            has_new_marks: false,
            memory,
        })
    }

    /// Returns the marks too, if they have to be stored.
    pub fn close(self) -> (Memory, Option<Marks>) {
        (self.memory, self.has_new_marks.then_some(self.marks))
    }

    pub fn local_pid(&self) -> i32 {
        self.here.server_pid()
    }

    /// It is put back only if its work has gone well, since it may otherwise be in the middle of a statement.
    fn take_writer(&mut self) -> Result<Writer> {
        self.writer.take().map_or_else(|| Writer::open(&self.server), Ok)
    }

    /// Returns what still differs.
    pub fn follow_schema(&mut self, fence: &mut Fence) -> Result<Vec<Finding>> {
        let [there, here] = Version::of_both(&mut fence.connection)?;
        let is_same =
            |[then_there, then_here]: &[Version; 2]| there.has_schema_of(then_there) && here.has_schema_of(then_here);
        if !self.memory.versions.as_ref().is_some_and(is_same) {
            let mut writer = self.take_writer()?;
            self.memory.left =
                schema::follow(&self.subscription, &self.server, &mut writer, &self.apart, self.deadline)?;
            self.writer = Some(writer);
            fence.begin()?;
            fence.put_up(&self.subscription.publications, true)?;
            subscriber::grant(&self.subscription, &mut fence.connection)?;
            let [there, _] = Version::of_both(&mut fence.connection)?;
            self.memory.versions = Some([there, here.clone()]);
            // It has a function for each role that owned a table when it was opened.
            self.reader = None;
        }
        self.memory.proven = here;
        Ok(self.memory.left.findings.clone())
    }

    pub fn awaits_rows(&self) -> bool {
        self.memory.left.awaits_rows
    }

    pub fn forget_schema(&mut self) {
        self.memory.versions = None
    }

    pub fn require_same_schema(&mut self) -> Result {
        if Version::in_pause(&mut self.here)?.schema == self.memory.proven.schema {
            return Ok(());
        }
        Err(Error::setup(
            "the schema has changed during switch_back",
            "This database goes on taking writes. Try again.",
        ))
    }

    pub fn follow_tables(&mut self, old: &mut Connection) -> Result {
        let now = tables::marks()?;
        let joined = tables::follow(&self.subscription, &mut self.here, old, &self.apart, &self.memory.left.unsettled)?;
        self.has_new_marks |= !joined.is_empty();
        self.marks.extend(joined.into_iter().filter_map(|oid| Some((oid, now.get(&oid)?.clone()))));
        Ok(())
    }

    pub fn drain_until(&mut self, deadline: Instant) -> Result<bool> {
        super::drain(&self.subscription, &mut self.here, Some(deadline))
    }

    pub fn drain(&mut self) -> Result {
        if super::drain(&self.subscription, &mut self.here, self.deadline)? { Ok(()) } else { Err(self.behind()?) }
    }

    /// For a stream that no statement there would get going again.
    pub fn get_past_failures(&mut self, old: &mut Connection) -> Result<bool> {
        let is_stuck = super::is_stuck(&self.subscription, &mut self.here, self.deadline)?;
        if is_stuck {
            super::give_up_stream(&self.subscription, &mut self.here, old)?;
        }
        Ok(is_stuck)
    }

    pub fn drain_copies(&mut self, old: &mut Connection) -> Result {
        match process::poll(self.deadline, || Ok(subscriber::has_copied_all(&self.subscription, old)?.then_some(())))? {
            Some(()) => self.drain(),
            None => Err(self.behind()?),
        }
    }

    fn behind(&mut self) -> Result<Error> {
        let altered = list(self.doubted()?.iter().take(20), |(table, _)| table.name.0.to_string());
        let altered =
            if altered.is_empty() { altered } else { format!("; altered here since the switchover: {altered}") };
        Ok(late(format!("the old server has not caught up, and its log may say why{altered}")))
    }

    /// Those that go back, and whose columns are the old server's.
    fn tables(&mut self) -> Result<Vec<Table>> {
        let mut all = tables::all(&self.subscription, &mut self.here)?;
        all.retain(|table| !self.apart.has_table(&table.name.0) && !self.memory.left.unsettled.contains(&table.name.0));
        Ok(all)
    }

    /// The streamed tables that may have changed with nothing in the stream to show it, each with its mark.
    fn doubted(&mut self) -> Result<Vec<(Table, String)>> {
        let mut now = tables::marks()?;
        let marked = self.tables()?.into_iter().filter_map(|table| now.remove(&table.oid).map(|mark| (table, mark)));
        Ok(marked.filter(|(table, mark)| table.is_published && self.marks.get(&table.oid) != Some(mark)).collect())
    }

    /// Outside the pause, a table's writers wait until both snapshots are taken, and if it differs, until it has been mended.
    pub fn settle_doubts(&mut self, is_paused: bool) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for (table, mark) in self.doubted()? {
            let mended = if is_paused { self.mend(&table)? } else { self.settle_beside_writers(&table)? };
            match mended {
                None => drop(self.marks.insert(table.oid, mark)),
                finding => findings.extend(finding),
            }
        }
        Ok(findings)
    }

    fn settle_beside_writers(&mut self, table: &Table) -> Result<Option<Finding>> {
        let lock = format!("LOCK ONLY {} IN SHARE MODE", table.name.0.quoted());
        // A session of its own can let go of the lock while this one keeps its snapshot.
        let mut locker = loopback(self.deadline)?;
        locker.query(&format!("BEGIN; {lock}"), &[]).and_then(|_| self.drain())?;
        if !rows::reading(table, || self.compare(table, false, || locker.query("ROLLBACK", &[]).map(drop)))? {
            return Ok(None);
        }
        xact::without_keeping_locks(|| {
            spi::dynamic(&lock, &[]).and_then(|_| self.drain()).and_then(|()| self.mend(table))
        })
    }

    /// Whether a logged table that is not streamed has been written since it last went back.
    pub fn has_other_rows(&mut self) -> Result<bool> {
        for table in self.tables()?.iter().filter(|table| table.is_logged && !table.is_published) {
            if self.memory.rows.get(&table.oid) != Some(&rows::reading(table, || rows::version(table))?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Those that are not streamed. The stream has been drained since they left it.
    pub fn follow_rows(&mut self, which: Which) -> Result<Vec<Finding>> {
        let mut compared = self.tables()?;
        compared.retain(|table| !table.is_published && (table.is_logged || which == Which::All));
        compared.sort_by_key(|table| table.is_view);
        compared.iter().filter_map(|table| self.mend(table).transpose()).collect()
    }

    /// Returns why it could not.
    fn mend(&mut self, table: &Table) -> Result<Option<Finding>> {
        let name = &table.name.0;
        let is_partial = self.apart.is_partial(name);
        let mended = rows::reading(table, || {
            let version = rows::version(table)?;
            if self.memory.rows.get(&table.oid) != Some(&version)
                && self.compare(table, !is_partial, || Ok(()))?
                && is_partial
            {
                return Err(Error::setup("it may have rows there that were never moved", "Make it equal by hand."));
            }
            Ok(version)
        });
        match mended {
            Ok(version) => self.memory.rows.insert(table.oid, version),
            Err(error) if error.passes_by_itself() => return Err(error),
            Err(error) => {
                return Ok(Some(Finding::new(ROWS, name.to_string(), "they differ").because(&error.without_rows())));
            }
        };
        Ok(None)
    }

    fn compare(&mut self, table: &Table, mends: bool, has_snapshot: impl FnMut() -> Result) -> Result<bool> {
        let open = || Reader::open(&self.server).map(compare::in_one_time_zone);
        let mut reader = self.reader.take().map_or_else(open, Ok)?;
        let mut writer = self.take_writer()?;
        let differs =
            rows::compare(&self.subscription, table, &mut reader, mends.then_some(&mut writer), has_snapshot)?;
        (self.reader, self.writer) = (Some(reader), Some(writer));
        Ok(differs)
    }

    /// With `is_alone`, every other session here has ended.
    pub fn follow_large_objects(&mut self, is_alone: bool) -> Result<Vec<Finding>> {
        if !(is_alone && self.memory.large_objects.look_unchanged(&mut self.here)?) {
            let mut writer = self.take_writer()?;
            let mut there = There { writer: &mut writer, apart: &self.apart.large_objects };
            self.memory.large_objects.bring_to(&mut there, &mut self.here)?;
            self.writer = Some(writer);
        }
        Ok(self.memory.large_objects.left.clone())
    }

    /// Only in a whole database is a namesake known to be the same sequence, which may then move backward.
    pub fn pair_sequences(&mut self, old: &mut Connection) -> Result {
        let sql = "SELECT json_build_object('schema', nspname, 'name', relname), c.oid, seqincrement > 0, seqcycle
            FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relpersistence <> 't' AND nspname !~ '^(receiver$|_pg_receiver_fence)' AND has_table_privilege(c.oid, 'UPDATE')";
        record! { struct Sequence { name: Json<Name>, oid: u32, ascends: bool, cycles: bool } }
        let read = |rows: Vec<Row>| records::<Sequence>(rows);
        let there: HashMap<Name, u32> =
            read(old.query(sql, &[])?)?.into_iter().map(|found| (found.name.0, found.oid)).collect();
        let is_whole = self.subscription.brings_all();
        let pair = |here: Sequence| {
            Some(Pair {
                from: here.oid,
                to: *there.get(&here.name.0)?,
                ascends: here.ascends,
                may_go_back: is_whole || here.cycles,
            })
        };
        self.memory.sequences = read(spi::latest(sql, &[])?)?.into_iter().filter_map(pair).collect();
        Ok(())
    }

    pub fn give_sequences(&mut self, old: &mut Connection) -> Result {
        sequences::hand_over(&self.memory.sequences, old, Toward::Publisher)
    }
}
