//! Has the server look again at rows that a deferrable constraint has let in for the time being.
use crate::pg::erase::Place;
use crate::pg::table::Table;
use crate::pg::{Oid, guarded, make_node, memory, process, role};
use pgrx::pg_sys as sys;

/// Rows that are written together lie side by side, so each run of them takes the memory of one.
#[derive(Clone, Default)]
pub struct Places(Vec<Run>);

#[derive(Clone, Copy)]
struct Run {
    block: u32,
    first: u16,
    last: u16,
}

impl Places {
    pub(super) fn push(&mut self, place: Place) {
        let (block, offset) = pgrx::itemptr::item_pointer_get_both(place.0);
        match self.0.last_mut() {
            Some(run) if run.block == block && run.last + 1 == offset => run.last = offset,
            _ => self.0.push(Run { block, first: offset, last: offset }),
        }
    }

    pub fn append(&mut self, more: Places) {
        self.0.extend(more.0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Raises the server's error if a row at one of these places still collides. The heap is locked, unless it has been dropped.
pub fn rows(heap: Oid, places: &Places) {
    // SAFETY: a catalog look-up.
    if unsafe { sys::get_rel_relkind(heap) } as u8 != b'r' {
        return;
    }
    let table = Table::open(heap);
    // SAFETY: the table is open. It may have been truncated or rewritten since, and then any row that it has will do.
    let blocks =
        unsafe { sys::RelationGetNumberOfBlocksInFork(table.executor().relation, sys::ForkNumber::MAIN_FORKNUM) };
    role::run_as_owner(table.ownership(), || {
        for index in table.indexes.iter().filter(|index| index.is_deferrable) {
            for run in places.0.iter().filter(|run| run.block < blocks) {
                process::check_interrupts();
                (run.first..=run.last).for_each(|offset| row(&table, index.oid, run.block, offset));
            }
        }
    });
    table.close();
}

/// Calls the constraint's own trigger function, which passes over a row that is dead by now.
fn row(table: &Table, index: Oid, block: u32, offset: u16) {
    // SAFETY: of an AFTER INSERT event the function reads the relation, the trigger's index and the slot's place.
    memory::scratch(|| unsafe {
        let mut trigger = sys::Trigger { tgconstrindid: index, ..Default::default() };
        let slot = table.staged().raw;
        pgrx::itemptr::item_pointer_set_all(&mut (*slot).tts_tid, block, offset);
        let event = make_node::<sys::TriggerData>(sys::NodeTag::T_TriggerData);
        (*event).tg_event = sys::TRIGGER_EVENT_INSERT | sys::TRIGGER_EVENT_ROW | sys::TRIGGER_EVENT_AFTER;
        (*event).tg_relation = table.executor().relation;
        (*event).tg_trigger = &raw mut trigger;
        (*event).tg_trigslot = slot;
        let mut function = sys::FmgrInfo::default();
        sys::fmgr_info(sys::F_UNIQUE_KEY_RECHECK.into(), &mut function);
        let call = sys::palloc0(size_of::<sys::FunctionCallInfoBaseData>()).cast::<sys::FunctionCallInfoBaseData>();
        (*call).flinfo = &raw mut function;
        (*call).context = event.cast();
        function.fn_addr.map(|recheck| guarded!(recheck(call)));
    })
}
