//! Copies parts, one a transaction.
use super::renewal::Renewal;
use super::request::{self, Fetched, Format};
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding, remote_type};
use crate::apply::commit_at;
use crate::apply::feed::Feed;
use crate::apply::target::Target;
use crate::catalog::registry::Copier;
use crate::catalog::subscription::{OnConflict, OnError, Subscription};
use crate::catalog::tables::{self, TableState};
use crate::catalog::{proof, sources};
use crate::error::{Error, Result};
use crate::failpoint;
use crate::pg::codec::RemoteType;
use crate::pg::{process, report, spi, xact};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::publisher::replication::Snapshot;
use crate::row::{Json, record, records};
use crate::schema::object::Object;
use crate::settings;
use crate::sqlstate;
use plan::Storage;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::rc::Rc;
use stream::tuple::Change;
use stream::{copy, frame};

/// Rows are written whenever this much has come, so that both servers work at once.
const WRITE_EVERY: usize = 256 << 10;

/// A part with more bad rows than this has a fault that parking does not help with.
const MOST_PARKED: u64 = 1000;

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub table: Published,
    /// What the table has to be brought into line with before its rows are replaced.
    pub objects: Vec<Object>,
    /// Small tables with the same number are read from the publisher together.
    pub group: Option<usize>,
    /// Once one of its parts has been read, the others have to be under the same snapshot.
    #[serde(default)]
    pub keeps_snapshot: bool,
    /// For `receiver.tables`: why a large table may hold one for longer than `max_snapshot_age`.
    pub snapshot_note: Option<String>,
}

record! {
    struct CopyPart { id: i64, table: i32, source: Json<Source>, condition: Option<String> }
}

/// One of the processes that copy.
#[derive(Clone, Copy)]
pub struct Lane {
    pub number: usize,
    /// Among so many are the groups of small tables dealt out. Any lane may take any other part.
    pub of: usize,
    /// It takes what the others have left. They have each copied a part first, so that every snapshot serves for some.
    pub is_sweeping: bool,
}

const UNCOPIED: &str = "SELECT id, table_id, source, condition FROM receiver.copy_part p
    WHERE id > $2::bigint AND copied_at IS NULL AND (SELECT subscription = $1::integer AND state = 'copying' FROM receiver.table_state t WHERE t.id = table_id)";

/// Takes parts until none is free, or the rest can wait for a new snapshot that is due.
pub fn work(subscription: &Rc<Subscription>, reader: &mut Reader, snapshot: &Snapshot, lane: Lane) -> Result {
    let next = format!(
        "{UNCOPIED} AND coalesce((source->>'group')::bigint % {} = {}, true)
         AND (NOT $3::boolean OR source->'keeps_snapshot' = 'true' AND id > (SELECT min(id) FROM receiver.copy_part WHERE table_id = p.table_id))
         ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED",
        lane.of, lane.number
    );
    let show = |progress: Copier| {
        let set = |copier: &mut Copier| *copier = Copier { pid: copier.pid, ..progress };
        subscription.key().with(|entry| set(&mut entry.copiers[lane.number]))
    };
    let mut after = 0_i64;
    let mut fetched_group = None;
    let mut fetched = HashMap::<i64, Fetched>::new();
    let mut renewal = Renewal::default();
    loop {
        process::reload_settings();
        let is_renewing = (after > 0 || lane.is_sweeping) && renewal.is_due(subscription, &mut reader.connection)?;
        let table = xact::attempt(|| {
            xact::begin();
            let part = records::<CopyPart>(spi::dynamic(&next, &[&subscription.id, &after, &is_renewing])?)?.pop();
            let state = part.as_ref().map_or(Ok(None), |part| tables::by_id(part.table))?;
            let (Some(part), Some(state)) = (part, state) else {
                xact::commit();
                return Ok(None);
            };
            after = part.id;
            let since = xact::now();
            let doing = format!("copying table {}", state.remote);
            process::show_activity(&doing, true);
            let progress = |rows: u64| show(Copier { pid: 0, table: state.id, rows, since });
            let copy = || {
                let group = part.source.0.group;
                if group.is_some() && std::mem::replace(&mut fetched_group, group) != group {
                    fetched = fetch_group(subscription, reader, &part)?;
                }
                copy_part(subscription, reader, snapshot, &state, &part, fetched.remove(&part.id), &progress)
            };
            let reason = "the stream has left out changes to it";
            let is_unasked = state.replace_rows && !state.is_resync && sources::has_own_rows(&state)?;
            // A write that is noted by the end may be one that the copy has replaced.
            let require_unwritten = || {
                if is_unasked && proof::is_written(state.id)? {
                    Err(state.rows_in_the_way(subscription, reason, proof::WRITTEN))
                } else {
                    Ok(())
                }
            };
            require_unwritten()?;
            let rows = report::catch(copy).map_err(|error| with_hint(error).during(doing))?;
            require_unwritten()?;
            spi::execute(
                "UPDATE receiver.copy_part SET copied_at = $2::pg_lsn, rows = $3::bigint WHERE id = $1::bigint",
                &[&after, &snapshot.lsn, &rows],
            )?;
            failpoint::reach("before_part_commit")?;
            // Under latest_wins a copied row has to lose to any write, so it is dated as early as can be.
            commit_at(None, i64::from(subscription.on_conflict == OnConflict::LatestWins))?;
            // A crash should not cost a part of a large table. Small tables share a flush.
            if part.condition.is_some() {
                xact::flush();
            }
            Ok(Some((state, part.condition.is_some())))
        });
        show(Copier::default());
        let Some((mut table, is_large)) = table? else { return Ok(()) };
        failpoint::reach("after_part_commit")?;
        if xact::transaction(|| table.end_copy())? && !is_large {
            super::indexes::build(subscription, table.id)?;
        }
        process::report_statistics(false);
    }
}

/// The rows of a small table and of the rest of its group, by part.
fn fetch_group(subscription: &Subscription, reader: &mut Reader, first: &CopyPart) -> Result<HashMap<i64, Fetched>> {
    let sql = format!("SELECT * FROM ({UNCOPIED} ORDER BY id LIMIT 1000) p WHERE source->>'group' = $3 ORDER BY id");
    let parts: Vec<CopyPart> =
        records(spi::dynamic(&sql, &[&subscription.id, &(first.id - 1), &first.source.0.group])?)?;
    let tables: Vec<&Published> = parts.iter().map(|part| &part.source.0.table).collect();
    Ok(parts.iter().map(|part| part.id).zip(request::small_tables(reader, &tables)?).collect())
}

fn copy_part(
    subscription: &Rc<Subscription>,
    reader: &mut Reader,
    snapshot: &Snapshot,
    state: &TableState,
    part: &CopyPart,
    fetched: Option<Fetched>,
    progress: &dyn Fn(u64),
) -> Result<u64> {
    let published = &part.source.0.table;
    state.mapping.require_reviewed(&published.name, &published.membership.numbers)?;
    if state.replace_rows {
        // Finds out before the old rows go, rather than after.
        if fetched.is_none() {
            reader.pin(&[published])?;
            reader.rest()?;
        }
        if let Some(rows) = super::replace::old_rows(subscription, snapshot, state, &part.source.0)? {
            return Ok(rows);
        }
    }
    // Bringing the table into line has changed its columns' numbers and places.
    let state = &tables::by_id(state.id)?.unwrap_or_else(|| state.clone());
    let binding = Binding::for_rewrite(Announced::from_catalog(published), state);
    let mut takes_binary = false;
    let mut has_key = false;
    if state.policy()?.storage == Storage::Heap {
        let target = Target::open(subscription, Rc::clone(&binding))?;
        takes_binary = target.takes_binary(reader.connection.server_major());
        has_key = target.has_unique_key;
        target.close();
    }
    // A parked row is kept as text, which an enum's binary value does not give.
    // Nor could an expression read it.
    let is_readable =
        |remote: RemoteType| remote.travels_in_binary() && !remote.differs_in(reader.connection.server_major());
    takes_binary &= subscription.on_error == OnError::Stop && !state.mapping.may_hide()
        || published.columns.iter().map(remote_type).all(is_readable);
    let fetched = fetched.filter(|fetched| takes_binary || fetched.format == Format::Text);
    let format = match &fetched {
        Some(fetched) => fetched.format,
        None if takes_binary && !reader.needs_definer(published) => Format::Binary,
        None => Format::Text,
    };

    // Collisions are possible only with rows that were there before.
    let is_preset = state.is_later_source && sources::belongs_to_extension(state)?;
    let row_by_row =
        (subscription.on_conflict != OnConflict::Stop || is_preset) && has_key && sources::has_rows(state)?;
    let mut feed = Feed::new(subscription, row_by_row, 0);
    feed.allowance = MOST_PARKED;
    let write_every = if feed.may_park() { settings::batch_memory() / 4 } else { WRITE_EVERY };
    // A parked row goes before all that the stream will apply, also where other parts are from an earlier snapshot.
    let earliest = "SELECT least(min(copied_at), $2::pg_lsn) FROM receiver.copy_part WHERE table_id = $1::integer";
    let earliest = spi::one(earliest, &[&state.id, &snapshot.lsn])?.value()?;
    let push = |messages: &[&[u8]], batch: &mut Batch| {
        let mut scratch = Vec::new();
        batch.conflicts.takes_preset_rows = is_preset;
        for message in messages {
            let row = match format {
                Format::Binary => copy::binary_row(message, &mut scratch)?,
                Format::Text => Some(copy::text_row(message, published.columns.len(), &mut scratch)?),
            };
            if let Some(new) = row {
                batch.push(&binding, snapshot.lsn.into(), Change::Insert { new })?;
            }
        }
        Ok(())
    };
    let mut write = |held: &mut Vec<u8>| {
        feed.write(&frame::unpack(held).flatten().collect::<Vec<_>>(), &|_| earliest, &push)?;
        held.clear();
        Ok::<_, Error>(())
    };
    let mut held = Vec::new();
    let mut messages = 0_u64;
    let mut take = |message: &[u8]| {
        frame::pack(&mut held, message);
        messages += 1;
        if held.len() >= write_every {
            write(&mut held)?;
            progress(messages);
        }
        Ok(())
    };
    match fetched {
        Some(fetched) => frame::unpack(&fetched.messages).flatten().try_for_each(&mut take)?,
        None => request::part(reader, published, part.condition.as_deref(), format, take)?,
    }
    write(&mut held)?;
    feed.finish(snapshot.lsn)?;
    // The binary format ends with a message that has no row.
    Ok(messages.saturating_sub((format == Format::Binary).into()))
}

fn with_hint(error: Error) -> Error {
    match (error.kind, error.code.as_str()) {
        (crate::error::Kind::Publisher, sqlstate::INSUFFICIENT_PRIVILEGE) => {
            error.hint("The role in the conninfo needs SELECT on the table and, if it has row security, BYPASSRLS.")
        }
        _ if error.hint.is_none() && crate::retry::is_about_data(&error) => {
            error.hint("Change the table here, or the row on the publisher, and the copy goes on by itself.")
        }
        _ => error,
    }
}

/// Ends the copies that a crash or a helper's failure has left with all their parts done. True if no part is left.
pub fn end_all(subscription: &Subscription) -> Result<bool> {
    let sql = "SELECT id FROM receiver.table_state t WHERE subscription = $1::integer AND state = 'copying'
        AND NOT EXISTS (SELECT FROM receiver.copy_part WHERE table_id = t.id AND copied_at IS NULL)";
    for id in xact::transaction(|| spi::column(sql, &[&subscription.id]))? {
        xact::transaction(|| tables::by_id(id)?.map_or(Ok(false), |mut state| state.end_copy()))?;
    }
    xact::transaction(|| Ok(spi::dynamic(&format!("{UNCOPIED} LIMIT 1"), &[&subscription.id, &0])?.is_empty()))
}
