//! SQL-callable functions. Arguments and results cross as text, through their types' own input and output.
use super::{codec, text, version};
use crate::error::{Error, Result};
use crate::row::{Field, Param, Row};
use pgrx::pg_sys as sys;
use std::ptr::null_mut;

/// The arguments of a call, by name.
pub struct Call(pub Vec<(String, Option<String>)>);

impl Call {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(given, _)| given == name)?.1.as_deref()
    }

    pub fn optional<T: Field>(&self, name: &str) -> Result<Option<T>> {
        Field::read(self.text(name).map(str::to_owned))
    }

    pub fn required<T: Field>(&self, name: &str) -> Result<T> {
        let is_null = || Error::argument(format!("{name} must not be NULL"), format!("Give {name} a value."));
        self.optional(name)?.ok_or_else(is_null)
    }
}

pub enum Reply {
    Value(Option<String>),
    Rows(Vec<Row>),
}

impl Reply {
    pub const VOID: Reply = Reply::Value(Some(String::new()));

    pub fn value(value: impl Param) -> Reply {
        Reply::Value(value.to_text())
    }
}

/// Has `dispatch` answer a call, by the name of the SQL function.
///
/// # Safety
/// `info` is the server's, for a function of this library.
pub unsafe fn answer(info: sys::FunctionCallInfo, dispatch: fn(&str, &Call) -> Result<Reply>) -> sys::Datum {
    // SAFETY: called by the server, with the arguments and result that the catalog declares.
    unsafe {
        super::report::for_server(|| {
            let function = (*(*info).flinfo).fn_oid;
            let name = text::from_c(sys::get_func_name(function)).unwrap_or_default();
            Ok(match dispatch(&name, &arguments(function, info))? {
                Reply::Value(Some(value)) => codec::from_text(sys::get_func_rettype(function), &value),
                Reply::Value(None) => {
                    (*info).isnull = true;
                    0.into()
                }
                Reply::Rows(rows) => materialize(info, &rows),
            })
        })
    }
}

/// # Safety
/// `info` is a call of `function`, whose input arguments all have names.
unsafe fn arguments(function: sys::Oid, info: sys::FunctionCallInfo) -> Call {
    let mut types = null_mut();
    let mut names = null_mut();
    let mut modes = null_mut();
    // SAFETY: the arrays start with one element an input argument.
    unsafe {
        let row = sys::SearchSysCache1(sys::SysCacheIdentifier::PROCOID as i32, function.into());
        sys::get_func_arg_info(row, &mut types, &mut names, &mut modes);
        sys::ReleaseSysCache(row);
        let mut given = Vec::new();
        for (at, argument) in (*info).args.as_slice((*info).nargs as usize).iter().enumerate() {
            let type_oid = match *types.add(at) {
                sys::ANYCOMPATIBLEOID => sys::get_fn_expr_argtype((*info).flinfo, at as i32),
                declared => declared,
            };
            let value = (!argument.isnull).then(|| text::decode(&codec::to_text(type_oid, argument.value)));
            given.push((text::from_c(*names.add(at)).unwrap_or_default(), value));
        }
        Call(given)
    }
}

/// # Safety
/// `info` is a call of a function that returns a set of rows.
unsafe fn materialize(info: sys::FunctionCallInfo, rows: &[Row]) -> sys::Datum {
    // SAFETY: the protocol of materialize mode; the store and its description live in the query's memory.
    unsafe {
        let result =
            (*info).resultinfo.cast::<sys::ReturnSetInfo>().as_mut().expect("called where a set is not accepted");
        super::memory::Context::borrow((*result.econtext).ecxt_per_query_memory).run(|| {
            sys::get_call_result_type(info, null_mut(), &mut result.setDesc);
            result.setResult = sys::tuplestore_begin_heap(true, false, sys::work_mem);
            result.returnMode = sys::SetFunctionReturnMode::SFRM_Materialize;
        });
        let columns = 0..(*result.setDesc).natts as usize;
        for row in rows {
            let cell = |at: usize| row.0.get(at)?.as_deref();
            let datum = |at: usize| {
                cell(at)
                    .map_or(0.into(), |value| codec::from_text(version::attribute(result.setDesc, at).atttypid, value))
            };
            let mut values: Vec<sys::Datum> = columns.clone().map(datum).collect();
            let mut nulls: Vec<bool> = columns.clone().map(|at| cell(at).is_none()).collect();
            sys::tuplestore_putvalues(result.setResult, result.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
        }
    }
    0.into()
}
