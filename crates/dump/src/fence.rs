//! Shows a database as it would be without what a move has altered in it.
use crate::Entry;
use crate::entry::is_derived;

/// `undo` has the statements with which its fence is lowered.
pub fn hide(entries: &mut Vec<Entry>, undo: &[String]) {
    let is_for_way_back = |sql: &String| {
        sql.rsplit_once(" TO ").is_some_and(|(_, role)| sql.starts_with("GRANT ") && is_derived(role, "receiver_back_"))
    };
    let is_undone = |sql: &String| {
        let function = sql.strip_prefix("REVOKE ALL ON FUNCTION pg_catalog.").and_then(|rest| rest.split_once('('));
        function.is_some_and(|(name, _)| {
            sql.ends_with(" FROM PUBLIC")
                && undo.iter().any(|undo| undo.starts_with(&format!("GRANT EXECUTE ON FUNCTION {name}(")))
        })
    };
    entries.retain_mut(|entry| match entry.kind.as_str() {
        "ACL" => {
            entry.statements.retain(|sql| !is_for_way_back(sql) && !is_undone(sql));
            !entry.statements.is_empty()
        }
        "EVENT TRIGGER" => {
            enable_again(entry, undo);
            true
        }
        _ => true,
    });
}

fn enable_again(trigger: &mut Entry, undo: &[String]) {
    let Some(alter) = trigger.statements.last().and_then(|sql| sql.strip_suffix(" DISABLE")) else { return };
    let mut forms = ["", " ALWAYS", " REPLICA"].into_iter().map(|when| format!("{alter} ENABLE{when}"));
    let Some(enable) = forms.find(|enable| undo.contains(enable)) else { return };
    trigger.statements.pop();
    trigger.withheld.extend((!enable.ends_with(" ENABLE")).then_some(enable));
}
