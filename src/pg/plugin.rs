//! The library as an output plugin. Given pgoutput's options it packs pgoutput's messages; otherwise it writes SQL.
use super::memory::Context;
use super::report::for_server;
use super::text::{self, Name};
use super::{Oid, cells, codec, packer, role, version};
use crate::error::Result;
use pgrx::pg_sys::{self as sys, ReorderBufferChangeType as Action};

type Decoding = *mut sys::LogicalDecodingContext;
type Transaction = *mut sys::ReorderBufferTXN;

pub struct Table {
    pub name: Name,
    /// `None` for a dropped column, and for a generated one that the key does not need.
    pub columns: Vec<Option<Column>>,
    /// Several rows may match one identity.
    pub may_repeat: bool,
    /// Other tables inherit from it.
    pub has_children: bool,
}

pub struct Column {
    pub name: String,
    pub base_type: Oid,
    pub always_identity: bool,
    /// It only serves to find rows.
    pub generated: bool,
    pub in_key: bool,
    pub has_equality: bool,
}

#[derive(PartialEq, Eq)]
pub enum Field {
    Null,
    Unchanged,
    Text(String),
}

/// What is decoded, as a [`Writer`] gets it.
pub enum Event<'a> {
    Begin,
    Commit,
    Insert(&'a Table, &'a [Field]),
    /// With the old row, if there is one, and the new.
    Update(&'a Table, Option<&'a [Field]>, &'a [Field]),
    Delete(&'a Table, Option<&'a [Field]>),
    Truncate {
        tables: &'a [Table],
        restart_identity: bool,
        cascade: bool,
    },
}

/// Turns events into statements.
pub trait Writer: Copy {
    /// The settings under which values are turned into text.
    const FORMATS: &[(&str, &str)];

    fn with_options(given: &[(String, Option<String>)]) -> Result<Self>;
    fn is_binary(self) -> bool;
    fn statement(self, event: Event<'_>) -> Option<String>;
}

#[derive(Clone, Copy)]
struct State<W> {
    writer: W,
    memory: Context<'static>,
}

pub fn callbacks<W: Writer>() -> sys::OutputPluginCallbacks {
    sys::OutputPluginCallbacks {
        startup_cb: Some(startup::<W>),
        begin_cb: Some(begin::<W>),
        change_cb: Some(change::<W>),
        truncate_cb: Some(truncate::<W>),
        commit_cb: Some(commit::<W>),
        ..Default::default()
    }
}

// SAFETY, for all below: the server calls these as output plugin callbacks, with live arguments, after `startup`.

unsafe extern "C-unwind" fn startup<W: Writer>(
    decoding: Decoding,
    output: *mut sys::OutputPluginOptions,
    creating: bool,
) {
    unsafe {
        for_server(|| {
            let option = |cell: &sys::ListCell| {
                let option = &*cell.ptr_value.cast::<sys::DefElem>();
                let value = option.arg.as_mut().map(|value| text::decode(&version::value_text(value)));
                (text::from_c(option.defname).unwrap_or_default(), value)
            };
            let given: Vec<(String, Option<String>)> =
                cells((*decoding).output_plugin_options).iter().map(option).collect();
            if given.iter().any(|(name, _)| name == "proto_version") {
                packer::start(decoding, output, creating);
                return Ok(());
            }
            let writer = W::with_options(&given)?;
            (*output).output_type = match writer.is_binary() {
                true => sys::OutputPluginOutputType::OUTPUT_PLUGIN_BINARY_OUTPUT,
                false => sys::OutputPluginOutputType::OUTPUT_PLUGIN_TEXTUAL_OUTPUT,
            };
            let memory = Context::borrow((*decoding).context);
            memory.run(|| {
                let state = sys::palloc(size_of::<State<W>>()).cast::<State<W>>();
                state.write(State { writer, memory: Context::borrow(memory.new_child()) });
                (*decoding).output_plugin_private = state.cast();
            });
            Ok(())
        })
    }
}

/// Writes the statement that `make` returns, if any.
unsafe fn emit<W: Writer>(decoding: Decoding, make: impl FnOnce(W) -> Option<String>) {
    unsafe {
        for_server(|| {
            let state = *(*decoding).output_plugin_private.cast::<State<W>>();
            if let Some(statement) = state.memory.run(|| make(state.writer)) {
                let bytes = text::encode(&statement);
                sys::OutputPluginPrepareWrite(decoding, true);
                sys::appendBinaryStringInfo(
                    (*decoding).out,
                    bytes.as_ptr().cast(),
                    i32::try_from(bytes.len()).unwrap_or(i32::MAX),
                );
                sys::OutputPluginWrite(decoding, true);
            }
            state.memory.reset();
            Ok(())
        })
    }
}

unsafe extern "C-unwind" fn begin<W: Writer>(decoding: Decoding, _: Transaction) {
    unsafe { emit(decoding, |writer: W| writer.statement(Event::Begin)) }
}

unsafe extern "C-unwind" fn commit<W: Writer>(decoding: Decoding, _: Transaction, _: sys::XLogRecPtr) {
    unsafe { emit(decoding, |writer: W| writer.statement(Event::Commit)) }
}

unsafe extern "C-unwind" fn change<W: Writer>(
    decoding: Decoding,
    _: Transaction,
    relation: sys::Relation,
    change: *mut sys::ReorderBufferChange,
) {
    unsafe {
        emit(decoding, |writer: W| {
            let table = describe(relation)?;
            let rows = || version::decoded_rows(change).map(|row| (!row.is_null()).then(|| fields(relation, row)));
            // A walsender that pg_receiver connects to has these settings already; any other session may not.
            let [old, new] = role::with_settings(W::FORMATS, rows);
            match (*change).action {
                Action::REORDER_BUFFER_CHANGE_INSERT => writer.statement(Event::Insert(&table, &new?)),
                Action::REORDER_BUFFER_CHANGE_UPDATE => writer.statement(Event::Update(&table, old.as_deref(), &new?)),
                _ => writer.statement(Event::Delete(&table, old.as_deref())),
            }
        })
    }
}

unsafe extern "C-unwind" fn truncate<W: Writer>(
    decoding: Decoding,
    _: Transaction,
    count: i32,
    relations: *mut sys::Relation,
    change: *mut sys::ReorderBufferChange,
) {
    unsafe {
        emit(decoding, |writer: W| {
            let tables: Vec<Table> = (0..count as usize).filter_map(|at| describe(*relations.add(at))).collect();
            let how = (*change).data.truncate;
            writer.statement(Event::Truncate {
                tables: &tables,
                restart_identity: how.restart_seqs,
                cascade: how.cascade,
            })
        })
    }
}

/// `None` for what is not a user's table.
unsafe fn describe(relation: sys::Relation) -> Option<Table> {
    unsafe {
        let class = &*(*relation).rd_rel;
        let columns = (*relation).rd_att;
        let name = Name {
            schema: text::from_c(sys::get_namespace_name(class.relnamespace))?,
            name: text::from_c(class.relname.data.as_ptr())?,
        };
        if !b"rp".contains(&(class.relkind as u8)) || name.schema == "receiver" {
            return None;
        }
        let key = sys::RelationGetIdentityKeyBitmap(relation);
        let full = class.relreplident as u8 == b'f';
        let column = |at: usize| {
            let form = version::attribute(columns, at);
            let in_index = !full && sys::bms_is_member(at as i32 + 1 - sys::FirstLowInvalidHeapAttributeNumber, key);
            (!form.attisdropped && (form.attgenerated == 0 || in_index)).then(|| {
                let in_key = full || in_index;
                let base = sys::getBaseType(form.atttypid);
                Column {
                    name: text::from_c(form.attname.data.as_ptr()).unwrap_or_default(),
                    base_type: base,
                    always_identity: form.attidentity as u8 == b'a',
                    generated: form.attgenerated != 0,
                    in_key,
                    has_equality: !full
                        || (*sys::lookup_type_cache(base, sys::TYPECACHE_CMP_PROC as i32)).cmp_proc
                            != sys::Oid::INVALID
                            && sys::get_typtype(base) as u8 != b'c',
                }
            })
        };
        // Fills in `rd_pkindex`.
        sys::RelationGetIndexList(relation);
        Some(Table {
            name,
            has_children: class.relhassubclass && class.relkind as u8 == b'r',
            columns: (0..(*columns).natts as usize).map(column).collect(),
            may_repeat: full && (*relation).rd_pkindex == sys::Oid::INVALID,
        })
    }
}

unsafe fn fields(relation: sys::Relation, row: sys::HeapTuple) -> Vec<Field> {
    unsafe {
        let columns = (*relation).rd_att;
        let count = (*columns).natts as usize;
        let mut values = vec![sys::Datum::from(0); count];
        let mut nulls = vec![true; count];
        sys::heap_deform_tuple(row, columns, values.as_mut_ptr(), nulls.as_mut_ptr());
        let field = |at: usize| {
            let form = version::attribute(columns, at);
            let value = values[at];
            if nulls[at] || form.attisdropped {
                Field::Null
            } else if form.attlen == -1
                && pgrx::varatt_is_1b_e(value.cast_mut_ptr())
                && u32::from(pgrx::vartag_1b_e(value.cast_mut_ptr())) == sys::vartag_external::VARTAG_ONDISK
            {
                Field::Unchanged
            } else {
                Field::Text(text::decode(&codec::to_text(form.atttypid, value)))
            }
        };
        (0..count).map(field).collect()
    }
}
