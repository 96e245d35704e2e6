//! The trigger that sees each key which a session writes, and what tells it from a user's.
use super::{cells, codec, report, text, version};
use crate::error::{Error, Result};
use pgrx::pg_sys as sys;

/// The condition on `pg_trigger` for a user's trigger that fires on a replica. Ours fire there too, and do nothing.
macro_rules! is_replica_trigger {
    () => {
        "tgenabled IN ('A', 'R') AND tgname !~ '^_pg_receiver_stamp'"
    };
}
pub(crate) use is_replica_trigger;

/// The same, for a trigger of an open table.
///
/// # Safety
/// `trigger` is the server's.
pub(super) unsafe fn fires_on_replica(trigger: &sys::Trigger) -> bool {
    // SAFETY: every trigger has a name.
    let name = unsafe { std::ffi::CStr::from_ptr(trigger.tgname) };
    b"AR".contains(&(trigger.tgenabled as u8)) && !name.to_bytes().starts_with(b"_pg_receiver_stamp")
}

/// The index by whose keys a table is stamped: its replica identity, or else its primary key. The caller has a lock on the table.
pub fn stamped_index(table: sys::Oid) -> Option<sys::Oid> {
    // SAFETY: the relation and the list are read before they are given up.
    unsafe {
        let relation = sys::relation_open(table, sys::NoLock as i32);
        let indexes = sys::RelationGetIndexList(relation);
        let class = &*(*relation).rd_rel;
        let has_own_identity = class.relkind as u8 == b'r' && !class.relispartition;
        let identity = Some((*relation).rd_replidindex).filter(|&index| has_own_identity && index != sys::Oid::INVALID);
        // Not `rd_pkindex`, which leaves out a key that is deferrable, or not yet attached to every partition.
        let index =
            identity.or_else(|| cells(indexes).iter().map(|cell| cell.oid_value).find(|&index| is_primary(index)));
        sys::list_free(indexes);
        sys::relation_close(relation, sys::NoLock as i32);
        index
    }
}

fn is_primary(index: sys::Oid) -> bool {
    // SAFETY: the index is read before it is closed.
    unsafe {
        let relation = sys::index_open(index, sys::AccessShareLock as i32);
        let is_primary = (*(*relation).rd_index).indisprimary;
        sys::index_close(relation, sys::AccessShareLock as i32);
        is_primary
    }
}

/// The texts of the columns of [`stamped_index`], in its order.
pub type Key = Vec<Option<String>>;

pub enum Written<'a> {
    /// Gives the keys before and after, or one of them.
    Row(&'a dyn Fn() -> Vec<Key>),
    Truncate,
}

unsafe extern "C-unwind" {
    fn toast_flatten_tuple(row: sys::HeapTuple, columns: sys::TupleDesc) -> sys::HeapTuple;
}

/// Before an update, it has every large value stored anew, so that subscribers are sent the whole row. After any write it
/// calls `note` with the trigger's argument.
///
/// # Safety
/// `info` is the server's.
pub unsafe fn answer(info: sys::FunctionCallInfo, note: fn(&str, Written<'_>) -> Result) -> sys::Datum {
    // SAFETY: the context is read as what its tag names, and its rows are of its relation.
    unsafe {
        report::for_server(|| {
            let context = (*info).context.as_ref().filter(|node| node.type_ == sys::NodeTag::T_TriggerData);
            let trigger = context.map(|_| &*(*info).context.cast::<sys::TriggerData>());
            let Some(trigger) = trigger.filter(|trigger| (*trigger.tg_trigger).tgnargs == 1) else {
                return Err(Error::argument("receiver.stamp is a trigger of pg_receiver's own", "Do not use it."));
            };
            let event = trigger.tg_event & sys::TRIGGER_EVENT_OPMASK;
            let columns = (*trigger.tg_relation).rd_att;
            if trigger.tg_event & sys::TRIGGER_EVENT_BEFORE != 0 {
                let row = if trigger.tg_newtuple.is_null() { trigger.tg_trigtuple } else { trigger.tg_newtuple };
                let has_large_values =
                    !row.is_null() && u32::from((*(*row).t_data).t_infomask) & sys::HEAP_HASEXTERNAL != 0;
                return Ok(
                    if has_large_values { super::guarded!(toast_flatten_tuple(row, columns)) } else { row }.into()
                );
            }
            let argument = text::from_c(*(*trigger.tg_trigger).tgargs).unwrap_or_default();
            let keys = || {
                let rows = [trigger.tg_trigtuple, trigger.tg_newtuple].into_iter().filter(|row| !row.is_null());
                rows.filter_map(|row| key_of(trigger.tg_relation, row)).collect()
            };
            note(
                &argument,
                if event == sys::TRIGGER_EVENT_TRUNCATE { Written::Truncate } else { Written::Row(&keys) },
            )?;
            Ok(0.into())
        })
    }
}

/// # Safety
/// `row` is of `table`, which is open.
unsafe fn key_of(table: sys::Relation, row: sys::HeapTuple) -> Option<Key> {
    // SAFETY: the key's numbers are read before its index is closed.
    unsafe {
        let index = sys::index_open(stamped_index((*table).rd_id)?, sys::AccessShareLock as i32);
        let form = &*(*index).rd_index;
        let numbers = form.indkey.values.as_slice(form.indnkeyatts as usize).to_vec();
        sys::index_close(index, sys::AccessShareLock as i32);
        let value = |number: i16| {
            let mut is_null = true;
            let datum = sys::SPI_getbinval(row, (*table).rd_att, number.into(), &mut is_null);
            let type_oid = version::attribute((*table).rd_att, number as usize - 1).atttypid;
            (!is_null).then(|| key_text(type_oid, &codec::to_text(type_oid, datum)))
        };
        Some(numbers.into_iter().map(value).collect())
    }
}

/// One text for the values that a type takes for equal, such as 1.0 and 1.00.
pub fn key_text(type_oid: sys::Oid, printed: &[u8]) -> String {
    let printed = text::decode(printed);
    // SAFETY: it is the type of a column of an open table.
    match unsafe { sys::getBaseType(type_oid) } {
        sys::NUMERICOID if printed.contains('.') => printed.trim_end_matches('0').trim_end_matches('.').into(),
        sys::BPCHAROID => printed.trim_end_matches(' ').into(),
        sys::FLOAT4OID | sys::FLOAT8OID if printed == "-0" => "0".into(),
        base if base.to_u32() >= sys::FirstNormalObjectId
            && codec::type_name(base, -1).rsplit('.').next() == Some("citext") =>
        {
            printed.to_lowercase()
        }
        _ => printed,
    }
}
