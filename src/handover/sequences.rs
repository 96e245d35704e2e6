//! Has one server's sequences go on from the other's, in the pause.
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::{spi, xact};
use crate::publisher::sequences::LOCKED_TOGETHER;
use crate::row::first;
use crate::schema::sequences::Pair;
use std::collections::HashMap;

/// One that has not been called since it was set or restarted shows its value only when it is read as a table.
const STATES: &str = "SELECT json_object_agg(oid, json_build_array(coalesce(value, substring(
        query_to_xml('SELECT last_value FROM ' || oid::regclass, false, true, '')::text FROM '>(-?[0-9]+)<')::bigint), value IS NOT NULL))
    FROM unnest($1::oid[]) oid, pg_sequence_last_value(oid) value";
const SET: &str = "SELECT count(setval(oid, value, is_called)) FROM unnest($1::oid[], $2::bigint[], $3::boolean[]) s (oid, value, is_called)";

/// By sequence: its last value, and whether that has been given out.
type States = HashMap<u32, (i64, bool)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Toward {
    Here,
    Publisher,
}

pub fn hand_over(pairs: &[Pair], publisher: &mut Connection, toward: Toward) -> Result {
    for some in pairs.chunks(LOCKED_TOGETHER) {
        let (from, to): (Vec<u32>, Vec<u32>) = some.iter().map(|pair| (pair.from, pair.to)).unzip();
        let (remote, local) = if toward == Toward::Here { (from, to) } else { (to, from) };
        // Both servers read at once.
        publisher.send(STATES, &[&remote])?;
        let here: States = xact::without_keeping_locks(|| spi::one(STATES, &[&local]))?.json()?;
        let there: States = first(publisher.rows()?).json()?;
        let (source, target) = if toward == Toward::Here { (there, here) } else { (here, there) };
        let change = |pair: &Pair| {
            let (&wanted, &present) = source.get(&pair.from).zip(target.get(&pair.to))?;
            let place = |(value, is_called): (i64, bool)| (if pair.ascends { value } else { !value }, is_called);
            (wanted != present && (pair.may_go_back || place(wanted) > place(present))).then_some((pair.to, wanted))
        };
        let (oids, (values, called)): (Vec<u32>, (Vec<i64>, Vec<bool>)) = some.iter().filter_map(change).unzip();
        match toward {
            _ if oids.is_empty() => {}
            Toward::Here => xact::without_keeping_locks(|| spi::execute(SET, &[&oids, &values, &called]))?,
            Toward::Publisher => drop(publisher.query(SET, &[&oids, &values, &called])?),
        }
    }
    Ok(())
}
