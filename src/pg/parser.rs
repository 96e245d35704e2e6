//! The server's parser: cuts scripts into statements, and admits from a raw stream only changes made of constants.
use super::text::{self, Name};
use super::version::{self, returns_rows};
use super::{cells, memory};
use pgrx::pg_sys::{self as sys, Node, NodeTag as Tag};

/// A column and its value as text; `None` is NULL.
pub type Cell = (String, Option<Vec<u8>>);

pub enum Statement {
    Insert { table: Name, rows: Vec<Vec<Cell>> },
    Update { table: Name, set: Vec<Cell>, key: Vec<Cell> },
    Delete { table: Name, key: Vec<Cell> },
    Truncate { tables: Vec<Name>, restart_identity: bool },
}

/// `None` for anything else. A syntax error is raised.
pub fn parse(sql: &[u8]) -> Option<Statement> {
    text::verify(sql);
    let sql = std::ffi::CString::new(sql).ok()?;
    // SAFETY: the tree is the parser's, and is copied out before its memory goes.
    memory::scratch(|| unsafe {
        let [only] = nodes(sys::raw_parser(sql.as_ptr(), sys::RawParseMode::RAW_PARSE_DEFAULT))[..] else {
            return None;
        };
        statement(cast::<sys::RawStmt>(only, Tag::T_RawStmt)?.stmt)
    })
}

pub fn is_one_statement(sql: &str) -> bool {
    // SAFETY: only the length of the parser's list is read.
    memory::scratch(|| unsafe {
        cells(sys::raw_parser(text::to_c(sql).as_ptr(), sys::RawParseMode::RAW_PARSE_DEFAULT)).len() == 1
    })
}

/// The statements of a script, without their semicolons. A syntax error is raised.
pub fn split(script: &str) -> Vec<String> {
    let script = text::to_c(script);
    let cut = |statement: &sys::RawStmt| {
        let rest = script.to_bytes().get(usize::try_from(statement.stmt_location).ok()?..)?;
        let length = usize::try_from(statement.stmt_len).ok().filter(|&length| length > 0).unwrap_or(rest.len());
        Some(text::decode(rest.get(..length)?.trim_ascii()))
    };
    // SAFETY: the tree is the parser's, and only positions are read from it.
    memory::scratch(|| unsafe {
        let statements = nodes(sys::raw_parser(script.as_ptr(), sys::RawParseMode::RAW_PARSE_DEFAULT));
        statements.into_iter().filter_map(|node| cut(cast(node, Tag::T_RawStmt)?)).collect()
    })
}

// SAFETY, for all below: every pointer is null or a node of a live parse tree, and is cast only by its tag.

unsafe fn cast<'a, T>(node: *mut Node, tag: Tag) -> Option<&'a T> {
    unsafe { (node.as_ref()?.type_ == tag).then(|| &*node.cast()) }
}

unsafe fn nodes(list: *mut sys::List) -> Vec<*mut Node> {
    unsafe { cells(list).iter().map(|cell| cell.ptr_value.cast()).collect() }
}

unsafe fn statement(node: *mut Node) -> Option<Statement> {
    unsafe {
        if let Some(insert) = cast::<sys::InsertStmt>(node, Tag::T_InsertStmt) {
            (insert.onConflictClause.is_null() && insert.withClause.is_null() && !returns_rows!(insert))
                .then_some(())?;
            let table = table(insert.relation)?;
            let Some(select) = cast::<sys::SelectStmt>(insert.selectStmt, Tag::T_SelectStmt) else {
                return Some(Statement::Insert { table, rows: vec![Vec::new()] });
            };
            (is_plain(select) && select.limitCount.is_null() && !select.valuesLists.is_null()).then_some(())?;
            let columns =
                nodes(insert.cols).into_iter().map(|column| Some(target(column)?.0)).collect::<Option<Vec<_>>>()?;
            let row = |list: *mut Node| {
                let values = nodes(list.cast()).into_iter().map(|value| constant(value)).collect::<Option<Vec<_>>>()?;
                (columns.is_empty() || values.len() == columns.len())
                    .then(|| columns.iter().cloned().chain(std::iter::repeat(String::new())).zip(values).collect())
            };
            Some(Statement::Insert {
                table,
                rows: nodes(select.valuesLists).into_iter().map(row).collect::<Option<_>>()?,
            })
        } else if let Some(update) = cast::<sys::UpdateStmt>(node, Tag::T_UpdateStmt) {
            (update.fromClause.is_null() && update.withClause.is_null() && !returns_rows!(update)).then_some(())?;
            let table = table(update.relation)?;
            let assignment =
                |node: *mut Node| target(node).and_then(|(column, value)| Some((column, constant(value)?)));
            let set = nodes(update.targetList).into_iter().map(assignment).collect::<Option<_>>()?;
            Some(Statement::Update { key: key(update.whereClause, &table)?, table, set })
        } else if let Some(delete) = cast::<sys::DeleteStmt>(node, Tag::T_DeleteStmt) {
            (delete.usingClause.is_null() && delete.withClause.is_null() && !returns_rows!(delete)).then_some(())?;
            let table = table(delete.relation)?;
            Some(Statement::Delete { key: key(delete.whereClause, &table)?, table })
        } else {
            let truncate = cast::<sys::TruncateStmt>(node, Tag::T_TruncateStmt)?;
            let tables = nodes(truncate.relations).into_iter().map(|name| table(name.cast())).collect::<Option<_>>()?;
            Some(Statement::Truncate { tables, restart_identity: truncate.restart_seqs })
        }
    }
}

fn is_plain(select: &sys::SelectStmt) -> bool {
    let lists =
        [select.sortClause, select.lockingClause, select.groupClause, select.distinctClause, select.windowClause];
    lists.iter().all(|list| list.is_null())
        && select.withClause.is_null()
        && select.limitOffset.is_null()
        && select.havingClause.is_null()
        && select.larg.is_null()
}

unsafe fn table(name: *mut sys::RangeVar) -> Option<Name> {
    unsafe {
        let name = cast::<sys::RangeVar>(name.cast(), Tag::T_RangeVar).filter(|name| name.catalogname.is_null())?;
        Some(Name {
            schema: text::from_c(name.schemaname).unwrap_or("public".into()),
            name: text::from_c(name.relname)?,
        })
    }
}

unsafe fn target(node: *mut Node) -> Option<(String, *mut Node)> {
    unsafe {
        let target = cast::<sys::ResTarget>(node, Tag::T_ResTarget).filter(|target| target.indirection.is_null())?;
        Some((text::from_c(target.name)?, target.val))
    }
}

/// The value goes through its column's input function, so a cast around it adds nothing and is not run.
unsafe fn uncast(mut node: *mut Node) -> *mut Node {
    while let Some(wrapper) = unsafe { cast::<sys::TypeCast>(node, Tag::T_TypeCast) } {
        node = wrapper.arg;
    }
    node
}

unsafe fn constant(node: *mut Node) -> Option<Option<Vec<u8>>> {
    unsafe {
        let node = uncast(node);
        cast::<sys::A_Const>(node, Tag::T_A_Const)?;
        Some(version::constant_value(node.cast()).as_mut().map(|value| version::value_text(value)))
    }
}

unsafe fn single_name(list: *mut sys::List) -> Option<String> {
    unsafe {
        let [name] = nodes(list)[..] else { return None };
        cast::<Node>(name, Tag::T_String).map(|_| text::decode(&version::value_text(name)))
    }
}

unsafe fn column(node: *mut Node) -> Option<String> {
    unsafe { single_name(cast::<sys::ColumnRef>(uncast(node), Tag::T_ColumnRef)?.fields) }
}

unsafe fn equality<'a>(node: *mut Node) -> Option<&'a sys::A_Expr> {
    unsafe {
        cast::<sys::A_Expr>(node, Tag::T_A_Expr)
            .filter(|test| test.kind == sys::A_Expr_Kind::AEXPR_OP && single_name(test.name).as_deref() == Some("="))
    }
}

/// `a = 1 AND b IS NULL`, perhaps inside `ctid = (SELECT ctid FROM ONLY the_table WHERE … LIMIT 1)`.
unsafe fn key(mut clause: *mut Node, of: &Name) -> Option<Vec<Cell>> {
    unsafe {
        if let Some(link) = equality(clause).filter(|test| column(test.lexpr).as_deref() == Some("ctid")) {
            let select = cast::<sys::SelectStmt>(
                cast::<sys::SubLink>(link.rexpr, Tag::T_SubLink)?.subselect,
                Tag::T_SelectStmt,
            )?;
            let ([from], [output]) = (&nodes(select.fromClause)[..], &nodes(select.targetList)[..]) else {
                return None;
            };
            let picks_one = constant(select.limitCount)?? == b"1"
                && column(cast::<sys::ResTarget>(*output, Tag::T_ResTarget)?.val)? == "ctid";
            (is_plain(select) && picks_one && table(from.cast())? == *of).then_some(())?;
            clause = select.whereClause;
        }
        let conjunction =
            cast::<sys::BoolExpr>(clause, Tag::T_BoolExpr).filter(|all| all.boolop == sys::BoolExprType::AND_EXPR);
        let test = |test: *mut Node| match cast::<sys::NullTest>(test, Tag::T_NullTest) {
            Some(null) if null.nulltesttype == sys::NullTestType::IS_NULL => Some((column(null.arg.cast())?, None)),
            Some(_) => None,
            None => equality(test).and_then(|test| Some((column(test.lexpr)?, constant(test.rexpr)?))),
        };
        conjunction.map_or(vec![clause], |all| nodes(all.args)).into_iter().map(test).collect()
    }
}
