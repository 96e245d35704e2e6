//! What we store that names a table's columns has to follow them: parked changes, and the key of a shared table.
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::Name;

pub fn renamed(table: &Name, old: &str, new: &str) -> Result {
    let sql = "UPDATE receiver.table_state SET source_key = array_replace(source_key, $3, $4)
        WHERE local_schema = $1 AND local_name = $2 AND $3 = ANY (source_key)";
    spi::execute(sql, &[&table.schema, &table.name, &old, &new])?;
    super::mapping::note_former_name(table, old, new)?;
    amend_parked(table, Some(old), Some(new), None)
}

pub fn dropped(table: &Name, column: &str) -> Result {
    amend_parked(table, Some(column), None, None)
}

/// `value` is what the rows that were there before have.
pub fn added(table: &Name, column: &str, value: Option<&str>) -> Result {
    amend_parked(table, None, Some(column), value)
}

fn amend_parked(table: &Name, old: Option<&str>, new: Option<&str>, value: Option<&str>) -> Result {
    let amended = |row: &str| {
        format!(
            "{row} - coalesce($3, '') || CASE WHEN $4 IS NULL THEN '{{}}' WHEN {row} ? $3 THEN jsonb_build_object($4, {row}->$3)
                WHEN $3 IS NULL AND change->>'op' = 'INSERT' THEN jsonb_build_object($4, $5) ELSE '{{}}' END"
        )
    };
    let sql = format!(
        "UPDATE receiver.parked_change
         SET found = {}, change = change || (SELECT coalesce(jsonb_object_agg(key, {}), '{{}}') FROM jsonb_each(change) WHERE key IN ('key', 'new'))
         WHERE tables && ARRAY(SELECT id FROM receiver.table_state WHERE local_schema = $1 AND local_name = $2)",
        amended("found"),
        amended("value")
    );
    spi::dynamic(&sql, &[&table.schema, &table.name, &old, &new, &value]).map(drop)
}
