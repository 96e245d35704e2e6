//! An open table: what the catalog says of it, and rows in its shape.
use super::memory::Context;
use super::text::{self, Name};
use super::{cells, codec, make_node, version};
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::ptr::null_mut;

const WRITE_LOCK: i32 = sys::RowExclusiveLock as i32;
const NO_LOCK: i32 = sys::NoLock as i32;

#[derive(Clone, Debug)]
pub struct Attribute {
    /// Empty for a dropped column.
    pub name: String,
    pub type_oid: Oid,
    pub typmod: i32,
    pub not_null: bool,
    pub generated: bool,
    pub has_default: bool,
    pub(super) collation: Oid,
    pub(super) by_value: bool,
    pub(super) length: i16,
}

#[derive(Clone, Debug)]
pub struct Index {
    pub oid: Oid,
    /// The leading plain columns of a valid, whole B-tree: those that a search can use.
    pub searchable: Vec<usize>,
    /// The attributes among its key columns.
    pub columns: Vec<usize>,
    /// How many key columns it has.
    pub width: usize,
    pub primary: bool,
    /// Unique, and checked at once.
    pub unique: bool,
    /// Every key column is searchable, and compared the default way with a deterministic collation.
    pub plain: bool,
    /// Unique or exclusive.
    pub refuses: bool,
    /// Refuses or computes something, so that it matters which versions of a row pass through it.
    pub observes: bool,
}

/// One value an attribute. Datums live in the memory context in which they were made.
#[derive(Clone)]
pub struct Values {
    pub(super) datums: Vec<Datum>,
    pub(super) nulls: Vec<bool>,
}

impl Values {
    #[inline]
    pub fn clear(&mut self) {
        self.nulls.fill(true)
    }

    #[inline]
    pub fn set(&mut self, attribute: usize, value: Option<Datum>) {
        self.datums[attribute] = value.unwrap_or(0.into());
        self.nulls[attribute] = value.is_none();
    }

    #[inline]
    pub fn get(&self, attribute: usize) -> Option<Datum> {
        (!self.nulls[attribute]).then(|| self.datums[attribute])
    }
}

pub struct Table {
    pub oid: Oid,
    pub owner: Oid,
    /// As `pg_class.relkind`.
    pub kind: u8,
    pub attributes: Vec<Attribute>,
    pub indexes: Vec<Index>,
    /// Has row triggers that fire on a replica.
    pub has_triggers: bool,
    /// Has a CHECK constraint.
    pub has_checks: bool,
    pub is_partition: bool,
    pub(super) relation: sys::Relation,
    pub(super) state: *mut sys::EState,
    pub(super) result: *mut sys::ResultRelInfo,
    defaults: Vec<*mut sys::ExprState>,
    loose_columns: sys::TupleDesc,
}

/// Finds a relation and locks it for writing.
pub fn find(name: &Name) -> Option<Oid> {
    let (schema, name) = (text::to_c(&name.schema), text::to_c(&name.name));
    // SAFETY: the strings outlive the look-up.
    let oid = unsafe {
        let target = sys::makeRangeVar(schema.as_ptr().cast_mut(), name.as_ptr().cast_mut(), -1);
        sys::RangeVarGetRelidExtended(target, WRITE_LOCK, sys::RVROption::RVR_MISSING_OK, None, null_mut())
    };
    (oid != Oid::INVALID).then_some(oid)
}

/// The `relkind` and owner of a relation that is locked.
pub fn kind_and_owner(oid: Oid) -> (u8, Oid) {
    // SAFETY: the relation is read before it is closed.
    unsafe {
        let relation = sys::relation_open(oid, NO_LOCK);
        let facts = ((*(*relation).rd_rel).relkind as u8, (*(*relation).rd_rel).relowner);
        sys::relation_close(relation, NO_LOCK);
        facts
    }
}

/// Whether `pg_catalog` has such a relation, as when an extension has put it there.
pub fn is_in_catalog(name: &std::ffi::CStr) -> bool {
    // SAFETY: a catalog look-up.
    unsafe { sys::get_relname_relid(name.as_ptr(), sys::PG_CATALOG_NAMESPACE.into()) != Oid::INVALID }
}

pub fn relation_name(oid: Oid) -> String {
    // SAFETY: a catalog look-up.
    unsafe { text::from_c(sys::get_rel_name(oid)) }.unwrap_or_default()
}

impl Table {
    /// Stays open until `close`, which must come before the transaction commits.
    pub fn open(oid: Oid) -> Table {
        // SAFETY: sets up an executor as the server's own apply worker does. All of it lives in the executor's memory.
        unsafe {
            let relation = sys::table_open(oid, WRITE_LOCK);
            let state = Context(sys::CurTransactionContext).run(|| sys::CreateExecutorState());
            Context((*state).es_query_cxt).run(|| {
                let (class, columns) = (&*(*relation).rd_rel, (*relation).rd_att);
                let attributes: Vec<Attribute> = (0..(*columns).natts as usize)
                    .map(|at| describe_attribute(version::attribute(columns, at)))
                    .collect();
                let entry = make_node::<sys::RangeTblEntry>(sys::NodeTag::T_RangeTblEntry);
                (*entry).rtekind = sys::RTEKind::RTE_RELATION;
                (*entry).relid = oid;
                (*entry).relkind = class.relkind;
                (*entry).rellockmode = WRITE_LOCK;
                let first = 1 - sys::FirstLowInvalidHeapAttributeNumber;
                version::set_range_table(
                    state,
                    entry,
                    sys::bms_add_range(null_mut(), first, first + attributes.len() as i32 - 1),
                );
                let result = make_node::<sys::ResultRelInfo>(sys::NodeTag::T_ResultRelInfo);
                sys::InitResultRelInfo(result, relation, 1, null_mut(), 0);
                (*state).es_opened_result_relations = sys::lappend(null_mut(), result.cast());
                (*state).es_output_cid = sys::GetCurrentCommandId(true);
                sys::MakePerTupleExprContext(state);
                let has_triggers = (*result).ri_TrigDesc.as_ref().is_some_and(|all| {
                    let fires =
                        |trigger: &sys::Trigger| b"AR".contains(&(trigger.tgenabled as u8)) && trigger.tgtype & 1 != 0;
                    std::slice::from_raw_parts(all.triggers, all.numtriggers as usize).iter().any(fires)
                });
                if !has_triggers {
                    // Spares each row the look at triggers, such as those of foreign keys, that never fire here.
                    (*result).ri_TrigDesc = null_mut();
                }
                Table {
                    oid,
                    owner: class.relowner,
                    kind: class.relkind as u8,
                    indexes: cells(sys::RelationGetIndexList(relation))
                        .iter()
                        .map(|cell| describe_index(cell.oid_value))
                        .collect(),
                    has_triggers,
                    has_checks: class.relchecks > 0,
                    is_partition: class.relispartition,
                    defaults: vec![null_mut(); attributes.len()],
                    loose_columns: null_mut(),
                    attributes,
                    relation,
                    state,
                    result,
                }
            })
        }
    }

    /// Memory that lasts until `close`.
    pub fn memory(&self) -> Context {
        // SAFETY: the executor is alive.
        Context(unsafe { (*self.state).es_query_cxt })
    }

    /// Memory that lasts until `forget_row`.
    #[inline]
    pub(super) fn row_memory(&self) -> Context {
        // SAFETY: the executor is alive.
        Context(unsafe { (*(*self.state).es_per_tuple_exprcontext).ecxt_per_tuple_memory })
    }

    /// Frees what expressions computed for the last row.
    #[inline]
    pub fn forget_row(&self) {
        self.row_memory().reset()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.attributes.iter().position(|attribute| !name.is_empty() && attribute.name == name)
    }

    pub fn generated(&self) -> impl Iterator<Item = usize> {
        (0..self.attributes.len()).filter(|&at| self.attributes[at].generated && !self.attributes[at].name.is_empty())
    }

    /// For each attribute but the dropped ones, its namesake in `root`, or itself if there is no root.
    pub(super) fn sources(&self, root: Option<&Table>) -> Vec<Option<usize>> {
        let source = |(at, attribute): (usize, &Attribute)| match root {
            _ if attribute.name.is_empty() => None,
            Some(root) if root.attributes.get(at).is_none_or(|same| same.name != attribute.name) => {
                root.position(&attribute.name)
            }
            _ => Some(at),
        };
        self.attributes.iter().enumerate().map(source).collect()
    }

    /// Puts a row of the root into a slot, which then borrows its datums.
    ///
    /// # Safety
    /// The slot is this table's, and `sources` is what `sources` returned.
    #[inline]
    pub(super) unsafe fn fill(&self, slot: *mut sys::TupleTableSlot, sources: &[Option<usize>], row: &Values) {
        // SAFETY: the slot has one value an attribute.
        unsafe {
            if u32::from((*slot).tts_flags) & sys::TTS_FLAG_EMPTY == 0 {
                sys::ExecClearTuple(slot);
            }
            for (at, source) in sources.iter().enumerate() {
                let (datum, null) = source.map_or((0.into(), true), |source| (row.datums[source], row.nulls[source]));
                *(*slot).tts_values.add(at) = datum;
                *(*slot).tts_isnull.add(at) = null;
            }
            // As ExecStoreVirtualTuple.
            (*slot).tts_flags &= !(sys::TTS_FLAG_EMPTY as u16);
            (*slot).tts_nvalid = sources.len() as i16;
            // Checks and generated columns may read it.
            (*slot).tts_tableOid = self.oid;
        }
    }

    pub fn nulls(&self) -> Values {
        Values { datums: vec![0.into(); self.attributes.len()], nulls: vec![true; self.attributes.len()] }
    }

    pub fn text(&self, row: &Values, attribute: usize) -> Option<Vec<u8>> {
        row.get(attribute).map(|datum| codec::to_text(self.attributes[attribute].type_oid, datum))
    }

    pub fn default_is_volatile(&self, attribute: usize) -> bool {
        // SAFETY: the expression is the catalog's, or null.
        self.memory().run(|| unsafe {
            sys::contain_volatile_functions(sys::build_column_default(self.relation, attribute as i32 + 1))
        })
    }

    /// Evaluates a column's default, in the current memory context.
    pub fn default(&mut self, attribute: usize) -> Option<Datum> {
        let mut null = false;
        // SAFETY: the expression is the catalog's, prepared in the executor's memory.
        unsafe {
            if self.defaults[attribute].is_null() {
                self.attributes[attribute].has_default.then_some(())?;
                let expression =
                    self.memory().run(|| sys::build_column_default(self.relation, attribute as i32 + 1)).as_mut()?;
                self.defaults[attribute] = sys::ExecPrepareExpr((&raw mut *expression).cast(), self.state);
            }
            let datum = sys::ExecEvalExpr(self.defaults[attribute], (*self.state).es_per_tuple_exprcontext, &mut null);
            (!null).then_some(datum)
        }
    }

    pub(super) fn new_slot(&self) -> *mut sys::TupleTableSlot {
        // SAFETY: the executor owns the slot, and releases it in `close`.
        self.memory().run(|| unsafe { sys::table_slot_create(self.relation, &mut (*self.state).es_tupleTable) })
    }

    /// A slot for rows that are not read from the table. It pins nothing, so it is cheap to have hundreds.
    pub(super) fn new_loose_slot(&mut self) -> *mut sys::TupleTableSlot {
        // SAFETY: the slot and its copy of the row type, which is not reference-counted, are freed with the executor.
        self.memory().run(|| unsafe {
            if self.loose_columns.is_null() {
                self.loose_columns = sys::CreateTupleDescCopyConstr((*self.relation).rd_att);
            }
            sys::MakeTupleTableSlot(self.loose_columns, sys::table_slot_callbacks(self.relation))
        })
    }

    /// Keeps the lock.
    pub fn close(self) {
        // SAFETY: the server's own order of shutting an executor down.
        unsafe {
            sys::ExecCloseResultRelations(self.state);
            sys::ExecResetTupleTable((*self.state).es_tupleTable, false);
            sys::FreeExecutorState(self.state);
            sys::table_close(self.relation, NO_LOCK);
        }
    }
}

fn describe_attribute(form: &sys::FormData_pg_attribute) -> Attribute {
    // SAFETY: a name is a C string.
    let name = unsafe { text::from_c(form.attname.data.as_ptr()) }.filter(|_| !form.attisdropped).unwrap_or_default();
    Attribute {
        name,
        type_oid: form.atttypid,
        typmod: form.atttypmod,
        not_null: form.attnotnull,
        generated: form.attgenerated != 0,
        // SAFETY: a catalog look-up.
        has_default: form.atthasdef
            || form.attidentity != 0
            || !form.attisdropped && unsafe { sys::get_typtype(form.atttypid) } == b'd' as std::ffi::c_char,
        collation: form.attcollation,
        by_value: form.attbyval,
        length: form.attlen,
    }
}

fn describe_index(oid: Oid) -> Index {
    // SAFETY: the arrays have one element a key column, and are read before the index is closed.
    unsafe {
        let index = sys::index_open(oid, WRITE_LOCK);
        let form = &*(*index).rd_index;
        let keys = form.indkey.values.as_slice(form.indnkeyatts as usize);
        let partial = !sys::heap_attisnull((*index).rd_indextuple, sys::Anum_pg_index_indpred as i32, null_mut());
        let usable = form.indisvalid && !partial && (*(*index).rd_rel).relam == sys::BTREE_AM_OID;
        let searchable: Vec<usize> =
            keys.iter().take_while(|&&key| usable && key > 0).map(|&key| key as usize - 1).collect();
        let ordinary = |at: usize| {
            let collation = *(*index).rd_indcollation.add(at);
            (*(*index).rd_opfamily.add(at)).to_u32() < sys::FirstNormalObjectId
                && (collation == Oid::INVALID || sys::get_collation_isdeterministic(collation))
        };
        let described = Index {
            oid,
            columns: keys.iter().filter(|&&key| key > 0).map(|&key| key as usize - 1).collect(),
            width: keys.len(),
            primary: form.indisprimary,
            unique: form.indisunique && form.indimmediate && form.indisready && !form.indisexclusion,
            plain: searchable.len() == keys.len() && (0..keys.len()).all(ordinary),
            refuses: form.indisunique || form.indisexclusion,
            observes: form.indisunique || form.indisexclusion || partial || keys.contains(&0),
            searchable,
        };
        sys::index_close(index, NO_LOCK);
        described
    }
}
