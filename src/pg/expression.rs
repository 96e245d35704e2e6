//! An SQL expression over some named values, compiled by the server.
use super::codec::{self, Decoder};
use super::memory::Arena;
use super::{cells, text};
use crate::error::{Error, Result};
use crate::sqlstate;
use pgrx::pg_sys::{self as sys, Oid};
use std::ffi::CStr;
use std::ptr::null_mut;
use stream::tuple::Value;

pub struct Expression {
    /// The values that it uses: the place of each among those that it was offered, and its type.
    inputs: Vec<(usize, Oid)>,
    /// `None` for NULL or a bare string, which take the type of their column.
    pub type_oid: Option<Oid>,
    state: *mut sys::ExprState,
    context: *mut sys::ExprContext,
    slot: *mut sys::TupleTableSlot,
    output: Box<sys::FmgrInfo>,
    memory: Arena,
    row_memory: Arena,
}

fn refusal(reason: &str, hint: &str) -> Error {
    Error::coded(crate::error::Kind::Setup, sqlstate::INVALID_OBJECT_DEFINITION, reason).hint(hint)
}

impl Expression {
    /// Compiling can call functions, so the caller acts as the role that is to run it.
    pub fn compile(sql: &str, offered: &[(&str, Oid)]) -> Result<Expression> {
        let values =
            offered.iter().map(|(name, oid)| format!("NULL::{} AS {}", codec::type_name(*oid, -1), text::quoted(name)));
        let query = text::to_c(&format!(
            "SELECT (\n{sql}\n) FROM (SELECT {}) published",
            values.collect::<Vec<_>>().join(", ")
        ));
        let memory = Arena::create();
        // SAFETY: the tree is the server's, and its shape is checked before it is read. All of it lives in `memory`.
        let compile = || unsafe {
            let tree = analyze(&query)?;
            let mut used = null_mut();
            sys::pull_varattnos(tree, 1, &mut used);
            let is_used = |number: i32| sys::bms_is_member(number - sys::FirstLowInvalidHeapAttributeNumber, used);
            if is_used(0) {
                return Err(refusal("it uses the whole row", "Name the columns."));
            }
            let inputs = offered
                .iter()
                .enumerate()
                .filter(|(at, _)| is_used(*at as i32 + 1))
                .map(|(at, (_, oid))| (at, *oid))
                .collect();
            let type_oid = sys::exprType(tree);
            let planned = sys::expression_planner(tree.cast());
            let judged = sys::copyObjectImpl(planned.cast()).cast();
            excuse_concatenations(judged, null_mut());
            if sys::contain_mutable_functions(judged) {
                let hint = "Use only immutable functions, and concat or format over text and numbers. A timestamptz needs AT TIME ZONE.";
                return Err(refusal("it could give another answer another time", hint));
            }
            let columns = sys::CreateTemplateTupleDesc(offered.len() as i32);
            for (at, (_, oid)) in offered.iter().enumerate() {
                sys::TupleDescInitEntry(columns, at as i16 + 1, std::ptr::null(), *oid, -1, 0);
            }
            let slot = sys::MakeTupleTableSlot(columns, &raw const sys::TTSOpsVirtual);
            let context = sys::CreateStandaloneExprContext();
            sys::ExecStoreAllNullTuple(slot);
            (*context).ecxt_scantuple = slot;
            let mut output = Box::<sys::FmgrInfo>::default();
            let mut function = Oid::INVALID;
            sys::getTypeOutputInfo(type_oid, &mut function, &mut false);
            sys::fmgr_info(function, &mut *output);
            Ok((inputs, type_oid, sys::ExecInitExpr(planned, null_mut()), context, slot, output))
        };
        let (inputs, type_oid, state, context, slot, output) = memory.context().run(compile)?;
        let type_oid = (type_oid != sys::UNKNOWNOID).then_some(type_oid);
        Ok(Expression { inputs, type_oid, state, context, slot, output, memory, row_memory: Arena::create() })
    }

    pub fn inputs(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.inputs.iter().map(|(at, _)| *at)
    }

    /// Appends the result's text to `out`; false if it is NULL. `values` and `decoders` have one for each value that was
    /// offered. `None` if a binary value is not one that its decoder takes.
    pub fn evaluate(&mut self, values: &[Value<'_>], decoders: &mut [Decoder], out: &mut Vec<u8>) -> Option<bool> {
        self.memory.context();
        let state = self.state;
        let context = self.context;
        let slot = self.slot;
        let output = &mut *self.output;
        // SAFETY: each value is of its column's type, and the slot has a place for it. The result is copied before it is freed.
        self.row_memory.run_and_reset(|| unsafe {
            for &(at, type_oid) in &self.inputs {
                let datum = decoders[at].datum(type_oid, values[at])?;
                *(*slot).tts_values.add(at) = datum.unwrap_or(0.into());
                *(*slot).tts_isnull.add(at) = datum.is_none();
            }
            let mut is_null = true;
            let result = sys::ExecEvalExpr(state, context, &mut is_null);
            if !is_null {
                out.extend_from_slice(CStr::from_ptr(sys::OutputFunctionCall(output, result)).to_bytes());
            }
            Some(!is_null)
        })
    }
}

/// `concat` and `format` count as stable, since the text of a date depends on settings. Over these types it does not, so
/// this gives them the number of an immutable function, in a copy that is only judged.
#[pgrx::pg_guard]
unsafe extern "C-unwind" fn excuse_concatenations(node: *mut sys::Node, context: *mut std::ffi::c_void) -> bool {
    use sys::{BOOLOID, BPCHAROID, INT2OID, INT4OID, INT8OID, NUMERICOID, TEXTOID, UNKNOWNOID, UUIDOID, VARCHAROID};
    let functions = [sys::F_CONCAT, sys::F_CONCAT_WS, sys::F_FORMAT_TEXT, sys::F_FORMAT_TEXT_ANY];
    let types = [TEXTOID, VARCHAROID, BPCHAROID, UNKNOWNOID, INT2OID, INT4OID, INT8OID, NUMERICOID, BOOLOID, UUIDOID];
    if node.is_null() {
        return false;
    }
    // SAFETY: a node is read as the type that its tag names.
    unsafe {
        if (*node).type_ == sys::NodeTag::T_FuncExpr {
            let call = &mut *node.cast::<sys::FuncExpr>();
            let is_plain = |argument: &sys::ListCell| types.contains(&sys::exprType(argument.ptr_value.cast()));
            if functions.contains(&call.funcid.to_u32()) && cells(call.args).iter().all(is_plain) {
                call.funcid = sys::F_TEXTCAT.into();
            }
        }
        sys::expression_tree_walker(node, Some(excuse_concatenations), context)
    }
}

/// The one expression of the query's select list.
///
/// # Safety
/// The result lives in the current memory context.
unsafe fn analyze(query: &CStr) -> Result<*mut sys::Node> {
    let is_not_one = || refusal("it is not one expression", "Write it as in a select list, with no name.");
    // SAFETY: the parser gives statements, and the analysis of one a query.
    unsafe {
        let [statement] = cells(sys::raw_parser(query.as_ptr(), sys::RawParseMode::RAW_PARSE_DEFAULT)) else {
            return Err(is_not_one());
        };
        let state = sys::make_parsestate(null_mut());
        (*state).p_sourcetext = query.as_ptr();
        (*state).p_resolve_unknowns = false;
        let analyzed = &*sys::transformTopLevelStmt(state, statement.ptr_value.cast());
        let ([target], [_]) = (cells(analyzed.targetList), cells(analyzed.rtable)) else { return Err(is_not_one()) };
        if analyzed.hasSubLinks || analyzed.hasAggs || analyzed.hasWindowFuncs || analyzed.hasTargetSRFs {
            return Err(refusal(
                "it has a subquery, an aggregate or a set",
                "An expression sees one row, and gives one value.",
            ));
        }
        Ok((*target.ptr_value.cast::<sys::TargetEntry>()).expr.cast())
    }
}
