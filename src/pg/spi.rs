//! SQL on this server. Parameters are bound as `text`, so statements cast them.
use super::xact::Scope;
use super::{guarded, report, role, text};
use crate::error::{Error, Kind, Result};
use crate::row::{Field, Params, Row, first};
use pgrx::pg_sys as sys;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_char;

thread_local! {
    static PLANS: RefCell<HashMap<&'static str, sys::SPIPlanPtr>> = RefCell::default();
}

/// Runs a statement of ours, keeping its plan for the life of the process.
pub fn query(sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
    prepared(sql, params, false)
}

/// As `query`, for one that only reads. It sees all that is committed, whatever the transaction's isolation.
pub fn latest(sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
    super::xact::with_fresh_snapshot(|| prepared(sql, params, true))
}

fn prepared(sql: &'static str, params: Params<'_>, read_only: bool) -> Result<Vec<Row>> {
    replan_now_and_then();
    run(params, read_rows, |types, values, nulls| {
        // SAFETY: SPI is connected, and the arrays have one element a parameter.
        unsafe {
            let plan = PLANS.with_borrow(|plans| plans.get(sql).copied()).unwrap_or_else(|| {
                let plan = sys::SPI_prepare(text::to_c(sql).as_ptr(), params.len() as i32, types);
                sys::SPI_keepplan(plan);
                PLANS.with_borrow_mut(|plans| plans.insert(sql, plan));
                plan
            });
            sys::SPI_execute_plan(plan, values, nulls, read_only, 0)
        }
    })
}

/// A plan that was made while the tables were small may read all of one for each row, and a copy makes them grow. Plans are made
/// anew whenever the count of queries has doubled.
fn replan_now_and_then() {
    thread_local!(static QUERIES: Cell<u64> = const { Cell::new(0) });
    QUERIES.set(QUERIES.get() + 1);
    if QUERIES.get() >= 4096 && QUERIES.get().is_power_of_two() {
        // SAFETY: it only marks the plans, as any change to the catalog may.
        unsafe { sys::ResetPlanCache() }
    }
}

pub fn one(sql: &'static str, params: Params<'_>) -> Result<Row> {
    query(sql, params).map(first)
}

/// The values of a query of one column.
pub fn column<T: Field>(sql: &'static str, params: Params<'_>) -> Result<Vec<T>> {
    query(sql, params)?.iter().map(Row::value).collect()
}

/// The same, where they are JSON.
pub fn documents<T: serde::de::DeserializeOwned>(sql: &'static str, params: Params<'_>) -> Result<Vec<T>> {
    query(sql, params)?.iter().map(Row::json).collect()
}

pub fn execute(sql: &'static str, params: Params<'_>) -> Result {
    query(sql, params).map(drop)
}

/// Runs a statement that was put together for the occasion.
pub fn dynamic(sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
    once(sql, params, false, read_rows)
}

/// Runs a query under the active snapshot, where the others take a new one.
pub fn read(sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
    once(sql, params, true, read_rows)
}

/// Has the queries of `work` planned as `owner`, though they run with our own rights. The planner calls functions that
/// it finds in a table's indexes, statistics and partition key, and those are the owner's code.
pub fn planned_as<T>(owner: role::Ownership, work: impl FnOnce() -> T) -> T {
    thread_local!(static PLANNER: Cell<(role::Ownership, sys::planner_hook_type)> = Cell::default());

    /// Puts the hook back, also when an error unwinds.
    struct Hooked(sys::planner_hook_type);

    impl Hooked {
        fn by(hook: sys::planner_hook_type) -> Hooked {
            // SAFETY: writes a process variable.
            Hooked(unsafe { std::ptr::replace(&raw mut sys::planner_hook, hook) })
        }
    }

    impl Drop for Hooked {
        fn drop(&mut self) {
            // SAFETY: writes a process variable.
            unsafe { sys::planner_hook = self.0 }
        }
    }

    unsafe extern "C-unwind" fn plan(
        query: *mut sys::Query,
        text: *const c_char,
        options: i32,
        params: sys::ParamListInfo,
    ) -> *mut sys::PlannedStmt {
        // SAFETY: called by the server, with the arguments that any planner takes.
        unsafe {
            report::for_server(|| {
                let (owner, earlier) = PLANNER.get();
                let _for_nested_queries = Hooked::by(earlier);
                Ok(role::run_as_owner(owner, || match earlier {
                    Some(earlier) => guarded!(earlier(query, text, options, params)),
                    None => sys::standard_planner(query, text, options, params),
                }))
            })
        }
    }

    let hooked = Hooked::by(Some(plan));
    PLANNER.set((owner, hooked.0));
    work()
}

/// The `bytea` in the second column of a query's first row, and the text of the first column.
pub fn blob(sql: &str, params: Params<'_>) -> Result<Option<(String, Vec<u8>)>> {
    once(sql, params, false, |table| {
        // SAFETY: the second column is read only if it holds a `bytea`.
        (table.numvals > 0).then(|| unsafe {
            let label = text::from_c(sys::SPI_getvalue(*table.vals, table.tupdesc, 1)).unwrap_or_default();
            let datum = sys::SPI_getbinval(*table.vals, table.tupdesc, 2, &mut false);
            assert!(sys::SPI_gettypeid(table.tupdesc, 2) == sys::BYTEAOID && !datum.is_null(), "not a bytea");
            (label, pgrx::varlena_to_byte_slice(sys::pg_detoast_datum_packed(datum.cast_mut_ptr())).to_vec())
        })
    })
}

fn once<T: Default>(
    sql: &str,
    params: Params<'_>,
    read_only: bool,
    read: impl FnOnce(&sys::SPITupleTable) -> T,
) -> Result<T> {
    let sql = text::to_c(sql);
    // SAFETY: SPI is connected, and the arrays have one element a parameter.
    run(params, read, |types, values, nulls| unsafe {
        sys::SPI_execute_with_args(sql.as_ptr(), params.len() as i32, types, values, nulls, read_only, 0)
    })
}

thread_local!(static PROCESSED: Cell<usize> = const { Cell::new(0) });

/// How many rows the last statement has changed.
pub fn processed() -> usize {
    PROCESSED.get()
}

fn run<T: Default>(
    params: Params<'_>,
    read: impl FnOnce(&sys::SPITupleTable) -> T,
    execute: impl FnOnce(*mut sys::Oid, *mut sys::Datum, *const c_char) -> i32,
) -> Result<T> {
    let texts: Vec<Option<String>> = params.iter().map(|param| param.to_text()).collect();
    let nulls: Vec<u8> = texts.iter().map(|text| if text.is_some() { b' ' } else { b'n' }).collect();
    // SAFETY: the datums and the result live in SPI's context, and are not used after SPI_finish.
    unsafe {
        sys::SPI_connect();
        let datum = |value: &Option<String>| {
            let bytes = text::encode(value.as_deref().unwrap_or_default());
            text::verify(&bytes);
            super::codec::varlena(&bytes)
        };
        let mut values: Vec<sys::Datum> = texts.iter().map(datum).collect();
        let status = execute(vec![sys::TEXTOID; texts.len()].as_mut_ptr(), values.as_mut_ptr(), nulls.as_ptr().cast());
        let processed = sys::SPI_processed;
        let result = sys::SPI_tuptable.as_ref().map(read).unwrap_or_default();
        PROCESSED.set(processed as usize);
        sys::SPI_finish();
        let failure = || Error::coded(Kind::Local, "XX000", format!("SPI failed with code {status}"));
        if status < 0 { Err(failure()) } else { Ok(result) }
    }
}

fn read_rows(table: &sys::SPITupleTable) -> Vec<Row> {
    // SAFETY: the table has `numvals` rows of `natts` columns.
    unsafe {
        let cell =
            |row: usize, column: i32| text::from_c(sys::SPI_getvalue(*table.vals.add(row), table.tupdesc, column));
        let row = |row: usize| Row((1..=(*table.tupdesc).natts).map(|column| cell(row, column)).collect());
        (0..table.numvals as usize).map(row).collect()
    }
}

/// Reads a query's rows in steps, under the snapshot that was active when it was opened.
pub struct Cursor(sys::Portal, Scope);

impl Cursor {
    pub fn open(sql: &str) -> Result<Cursor> {
        let sql = text::to_c(sql);
        let mut portal = std::ptr::null_mut();
        let name = std::ptr::null();
        let options = sys::CURSOR_OPT_NO_SCROLL as i32;
        // SAFETY: SPI is connected. The portal lasts until it is closed or the transaction ends.
        run(&[], read_rows, |types, values, nulls| unsafe {
            portal = sys::SPI_cursor_open_with_args(name, sql.as_ptr(), 0, types, values, nulls, true, options);
            0
        })?;
        Ok(Cursor(portal, Scope::current()))
    }

    pub fn fetch(&mut self, rows: usize) -> Result<Vec<Row>> {
        self.1.check();
        run(&[], read_rows, |_, _, _| {
            // SAFETY: the portal is open.
            unsafe { sys::SPI_cursor_fetch(self.0, true, rows as i64) };
            0
        })
    }

    pub fn close(self) {
        self.1.check();
        // SAFETY: the portal is open.
        unsafe { sys::SPI_cursor_close(self.0) }
    }
}
