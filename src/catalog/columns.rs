//! What we store that names a table's columns has to follow them: places, parked changes, and the key of a shared table.
use crate::error::Result;
use crate::pg::spi;
use plan::columns::Places;

pub fn places(table: i32) -> Result<Places> {
    let stored = spi::one("SELECT places FROM receiver.column_place WHERE table_id = $1::integer", &[&table])?;
    Ok(stored.json::<Option<Places>>()?.unwrap_or_default())
}

pub fn set_places(table: i32, places: &Places) -> Result {
    if places.0.is_empty() {
        return spi::execute("DELETE FROM receiver.column_place WHERE table_id = $1::integer", &[&table]);
    }
    let sql = "INSERT INTO receiver.column_place VALUES ($1::integer, $2::jsonb) ON CONFLICT (table_id) DO UPDATE SET places = $2::jsonb";
    spi::execute(sql, &[&table, &serde_json::to_value(places)?])
}

pub fn renamed(table: i32, old: &str, new: &str) -> Result {
    let sql = "UPDATE receiver.table_state SET source_key = array_replace(source_key, $2, $3) WHERE id = $1::integer AND $2 = ANY (source_key)";
    spi::execute(sql, &[&table, &old, &new])?;
    amend_parked(table, Some(old), Some(new), None)
}

pub fn dropped(table: i32, column: &str) -> Result {
    amend_parked(table, Some(column), None, None)
}

/// `value` is what the rows that were there before have.
pub fn added(table: i32, column: &str, value: Option<&str>) -> Result {
    amend_parked(table, None, Some(column), value)
}

fn amend_parked(table: i32, old: Option<&str>, new: Option<&str>, value: Option<&str>) -> Result {
    let amended = |row: &str| {
        format!(
            "{row} - coalesce($2, '') || CASE WHEN $3 IS NULL THEN '{{}}' WHEN {row} ? $2 THEN jsonb_build_object($3, {row}->$2)
                WHEN $2 IS NULL AND change->>'op' = 'INSERT' THEN jsonb_build_object($3, $4) ELSE '{{}}' END"
        )
    };
    let sql = format!(
        "UPDATE receiver.parked_change
         SET found = {}, change = change || (SELECT coalesce(jsonb_object_agg(key, {}), '{{}}') FROM jsonb_each(change) WHERE key IN ('key', 'new'))
         WHERE tables && ARRAY[$1::integer]",
        amended("found"),
        amended("value")
    );
    spi::dynamic(&sql, &[&table, &old, &new, &value]).map(drop)
}
