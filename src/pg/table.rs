//! An open table: what the catalog says of it, and the executor that works on it.
use super::memory::Context;
use super::text::{self, Name};
use super::values::{Slot, Values};
use super::xact::Scope;
use super::{cells, make_node, trigger, version};
use pgrx::pg_sys::{self as sys, Oid};
use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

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
    /// It refuses a row only when it is asked again.
    pub is_deferrable: bool,
}

pub struct Definition {
    pub oid: Oid,
    pub owner: Oid,
    pub schema: Oid,
    /// As `pg_class.relkind`.
    pub kind: u8,
    pub attributes: Vec<Attribute>,
    pub indexes: Vec<Index>,
    /// Has row triggers that fire on a replica.
    pub has_triggers: bool,
    /// Has a CHECK constraint.
    pub has_checks: bool,
    pub is_partition: bool,
}

pub struct Table {
    pub(super) definition: Rc<Definition>,
    /// The table in whose shape its rows come: itself, or a partitioned table above it.
    pub(super) root: Rc<Definition>,
    /// For each attribute, the root's; none for a dropped one.
    pub(super) sources: Vec<Option<usize>>,
    scope: Scope,
    executor: Executor,
    defaults: Vec<Cell<*mut sys::ExprState>>,
    slots: [*mut sys::TupleTableSlot; 2],
    loose_slots: RefCell<Vec<*mut sys::TupleTableSlot>>,
}

#[derive(Clone, Copy)]
pub(super) struct Executor {
    pub relation: sys::Relation,
    pub state: *mut sys::EState,
    pub result: *mut sys::ResultRelInfo,
}

impl std::ops::Deref for Table {
    type Target = Definition;

    fn deref(&self) -> &Definition {
        &self.definition
    }
}

/// Finds a relation and locks it for writing.
pub fn find(name: &Name) -> Option<Oid> {
    let schema = text::to_c(&name.schema);
    let name = text::to_c(&name.name);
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

/// Invalid if there is none.
pub fn schema(name: &str) -> Oid {
    // SAFETY: a catalog look-up.
    unsafe { sys::get_namespace_oid(text::to_c(name).as_ptr(), true) }
}

/// Makes those who grant rights for a while take turns, until the transaction ends. Nothing else takes this lock.
pub fn lock_grants() {
    // SAFETY: takes a lock, inside a transaction.
    unsafe { sys::LockDatabaseObject(sys::NamespaceRelationId, Oid::INVALID, 0, sys::ExclusiveLock as i32) }
}

/// Tells every process, at the commit, that the relation's definition may have changed.
pub fn invalidate(oid: Oid) {
    // SAFETY: the relation exists, and a transaction is open.
    unsafe { sys::CacheInvalidateRelcacheByRelid(oid) }
}

pub fn relation_name(oid: Oid) -> String {
    // SAFETY: a catalog look-up.
    unsafe { text::from_c(sys::get_rel_name(oid)) }.unwrap_or_default()
}

impl Table {
    /// Stays open until `close`, which must come before the transaction commits.
    pub fn open(oid: Oid) -> Table {
        let scope = Scope::current();
        // SAFETY: sets up an executor as the server's own apply worker does. All of it lives in the executor's memory.
        unsafe {
            let relation = sys::table_open(oid, WRITE_LOCK);
            let state = Context::borrow(sys::CurTransactionContext).run(|| sys::CreateExecutorState());
            Context::borrow((*state).es_query_cxt).run(|| {
                let class = &*(*relation).rd_rel;
                let columns = (*relation).rd_att;
                let attributes: Vec<Attribute> = (0..(*columns).natts as usize)
                    .map(|at| describe_attribute(version::attribute(columns, at)))
                    .collect();
                let entry = make_node::<sys::RangeTblEntry>(sys::NodeTag::T_RangeTblEntry);
                (*entry).rtekind = sys::RTEKind::RTE_RELATION;
                (*entry).relid = oid;
                (*entry).relkind = class.relkind;
                (*entry).rellockmode = WRITE_LOCK;
                let first = 1 - sys::FirstLowInvalidHeapAttributeNumber;
                let all = sys::bms_add_range(null_mut(), first, first + attributes.len() as i32 - 1);
                version::set_range_table(state, entry, all);
                let result = make_node::<sys::ResultRelInfo>(sys::NodeTag::T_ResultRelInfo);
                sys::InitResultRelInfo(result, relation, 1, null_mut(), 0);
                (*state).es_opened_result_relations = sys::lappend(null_mut(), result.cast());
                (*state).es_output_cid = sys::GetCurrentCommandId(true);
                sys::MakePerTupleExprContext(state);
                let has_triggers = (*result).ri_TrigDesc.as_ref().is_some_and(|all| {
                    let fires = |one: &sys::Trigger| one.tgtype & 1 != 0 && trigger::fires_on_replica(one);
                    std::slice::from_raw_parts(all.triggers, all.numtriggers as usize).iter().any(fires)
                });
                if !has_triggers {
                    // Spares each row the look at triggers, such as those of foreign keys, that never fire here.
                    (*result).ri_TrigDesc = null_mut();
                }
                let definition = Rc::new(Definition {
                    oid,
                    owner: class.relowner,
                    schema: class.relnamespace,
                    kind: class.relkind as u8,
                    indexes: cells(sys::RelationGetIndexList(relation))
                        .iter()
                        .map(|cell| describe_index(cell.oid_value))
                        .collect(),
                    has_triggers,
                    has_checks: class.relchecks > 0,
                    is_partition: class.relispartition,
                    attributes,
                });
                Table {
                    root: Rc::clone(&definition),
                    sources: sources(&definition, &definition),
                    scope,
                    executor: Executor { relation, state, result },
                    defaults: vec![Cell::new(null_mut()); definition.attributes.len()],
                    slots: [(); 2].map(|()| sys::table_slot_create(relation, &mut (*state).es_tupleTable)),
                    loose_slots: RefCell::default(),
                    definition,
                }
            })
        }
    }

    /// Opens a partition of this table, to take rows in this one's shape.
    pub fn open_partition(&self, oid: Oid) -> Table {
        let table = Table::open(oid);
        Table { root: Rc::clone(&self.root), sources: sources(&table, &self.root), ..table }
    }

    /// The pointers are valid while the table is borrowed.
    #[inline]
    pub(super) fn executor(&self) -> Executor {
        self.scope.check();
        self.executor
    }

    pub(super) fn memory(&self) -> Context<'_> {
        // SAFETY: the executor is alive.
        unsafe { Context::borrow((*self.executor().state).es_query_cxt) }
    }

    /// For what is computed for one row, until `forget_row`.
    #[inline]
    pub(super) fn row_memory(&self) -> Context<'_> {
        // SAFETY: the executor is alive.
        unsafe { Context::borrow((*(*self.executor().state).es_per_tuple_exprcontext).ecxt_per_tuple_memory) }
    }

    /// # Safety
    /// What expressions have computed is not used again.
    #[inline]
    pub(super) unsafe fn forget_row(&self) {
        // SAFETY: by the contract.
        unsafe { self.row_memory().reset() }
    }

    pub fn default_is_volatile(&self, attribute: usize) -> bool {
        // SAFETY: the expression is the catalog's, or null.
        unsafe { sys::contain_volatile_functions(self.default_expression(attribute)) }
    }

    pub(super) fn default_expression(&self, attribute: usize) -> *mut sys::Node {
        if !self.attributes[attribute].has_default {
            return null_mut();
        }
        // SAFETY: the table has the attribute.
        self.memory().run(|| unsafe { sys::build_column_default(self.executor.relation, attribute as i32 + 1) })
    }

    pub fn set_default(&self, row: &mut Values, attribute: usize) {
        let state = self.executor().state;
        let prepared = &self.defaults[attribute];
        let mut null = true;
        // SAFETY: the expression is the catalog's, so of the attribute's type. Its value is copied before it is freed.
        unsafe {
            if prepared.get().is_null() {
                prepared.set(sys::ExecPrepareExpr(self.default_expression(attribute).cast(), state));
            }
            let evaluate = |expression: &mut sys::ExprState| {
                sys::ExecEvalExprSwitchContext(expression, (*state).es_per_tuple_exprcontext, &mut null)
            };
            let datum = prepared.get().as_mut().map(evaluate);
            let value = if null { None } else { datum };
            row.set_copy(attribute, self.attributes[attribute].type_oid, value);
            self.forget_row();
        }
    }

    /// For a row that is read from the table.
    #[inline]
    pub(super) fn found(&self) -> Slot<'_> {
        self.scope.check();
        // SAFETY: made in `open`.
        unsafe { Slot::of(self, self.slots[0]) }
    }

    /// For a row that is about to be written.
    #[inline]
    pub(super) fn staged(&self) -> Slot<'_> {
        self.scope.check();
        // SAFETY: made in `open`.
        unsafe { Slot::of(self, self.slots[1]) }
    }

    /// One of the slots that pin nothing, of which it is cheap to have hundreds.
    #[inline]
    pub(super) fn loose_slot(&self, number: usize) -> Slot<'_> {
        let relation = self.executor().relation;
        let mut slots = self.loose_slots.borrow_mut();
        while slots.len() <= number {
            // SAFETY: the slots and their copy of the row type, which is not reference-counted, go with the executor.
            let slot = self.memory().run(|| unsafe {
                let copy = || sys::CreateTupleDescCopyConstr((*relation).rd_att);
                let columns = slots.first().map_or_else(copy, |&first| (*first).tts_tupleDescriptor);
                sys::MakeTupleTableSlot(columns, sys::table_slot_callbacks(relation))
            });
            slots.push(slot);
        }
        // SAFETY: made above.
        unsafe { Slot::of(self, slots[number]) }
    }

    /// Keeps the lock.
    pub fn close(self) {
        let Executor { relation, state, .. } = self.executor();
        // SAFETY: the server's own order of shutting an executor down.
        unsafe {
            sys::ExecCloseResultRelations(state);
            sys::ExecResetTupleTable((*state).es_tupleTable, false);
            sys::FreeExecutorState(state);
            sys::table_close(relation, NO_LOCK);
        }
    }
}

impl Definition {
    /// Whether another transaction has it locked for writing.
    pub fn has_other_writers(&self) -> bool {
        let mut count = 0;
        // SAFETY: the tag is that of this relation, and the list is freed once.
        unsafe {
            let tag = sys::LOCKTAG {
                locktag_field1: sys::MyDatabaseId.into(),
                locktag_field2: self.oid.into(),
                locktag_type: sys::LockTagType::LOCKTAG_RELATION as u8,
                locktag_lockmethodid: sys::DEFAULT_LOCKMETHOD as u8,
                ..Default::default()
            };
            sys::pfree(sys::GetLockConflicts(&tag, sys::ShareLock as i32, &mut count).cast());
        }
        count > 0
    }

    pub fn ownership(&self) -> super::role::Ownership {
        super::role::Ownership { role: self.owner, schema: self.schema }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.attributes.iter().position(|attribute| !name.is_empty() && attribute.name == name)
    }

    pub fn generated(&self) -> impl Iterator<Item = usize> {
        (0..self.attributes.len()).filter(|&at| self.attributes[at].generated && !self.attributes[at].name.is_empty())
    }
}

/// For each attribute but the dropped ones, its namesake in `root`.
fn sources(table: &Definition, root: &Definition) -> Vec<Option<usize>> {
    let source = |(at, attribute): (usize, &Attribute)| {
        let is_in_place = root.attributes.get(at).is_some_and(|same| same.name == attribute.name);
        let source = if is_in_place { at } else { root.position(&attribute.name)? };
        (!attribute.name.is_empty() && root.attributes[source].type_oid == attribute.type_oid).then_some(source)
    };
    table.attributes.iter().enumerate().map(source).collect()
}

fn describe_attribute(form: &sys::FormData_pg_attribute) -> Attribute {
    // SAFETY: a name is a C string.
    let name = unsafe { text::from_c(form.attname.data.as_ptr()) }.unwrap_or_default();
    let name = if form.attisdropped { String::new() } else { name };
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
            is_deferrable: !form.indimmediate && form.indisready,
            searchable,
        };
        sys::index_close(index, NO_LOCK);
        described
    }
}

/// A lock that stands for one row of an extension's table, whether that is there or not. No SQL can take it. It lasts until
/// the transaction ends.
pub fn lock_numbered(table: Oid, number: u32, waits: bool) -> bool {
    let tag = sys::LOCKTAG {
        locktag_field1: super::shared::database(),
        locktag_field2: table.to_u32(),
        locktag_field3: number,
        locktag_field4: 0,
        locktag_type: sys::LockTagType::LOCKTAG_OBJECT as u8,
        locktag_lockmethodid: sys::DEFAULT_LOCKMETHOD as u8,
    };
    // SAFETY: takes a lock, inside a transaction.
    unsafe {
        sys::LockAcquire(&tag, sys::ExclusiveLock as i32, false, !waits)
            != sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
    }
}
