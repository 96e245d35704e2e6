//! The publisher's sequences, and their values.
use super::catalog::PUBLISHED;
use crate::error::Result;
use crate::pg::libpq::Connection;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// Reading a sequence locks it until the transaction ends, and a server has room for only a few thousand locks.
pub const LOCKED_TOGETHER: usize = 500;

/// What a sequence has to do with the publications.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// A published table or schema has it, or a default, trigger or function names it.
    Needed,
    /// No table has it, but it shares a schema with a published one, so their application may draw from it.
    Nearby,
    None,
}

#[derive(Serialize, Deserialize)]
pub struct Sequence {
    pub oid: u32,
    pub name: String,
    /// The published table that uses it, and the column that owns it.
    pub tab: Option<u32>,
    pub col: Option<String>,
    pub reach: Reach,
    pub readable: bool,
    pub standalone: bool,
    /// `None` if it has not been read, or not been called since it was made or restarted.
    pub value: Option<i64>,
    pub called: Option<bool>,
}

/// All of the database's, without their values.
pub async fn list(connection: &mut Connection, publications: &Vec<String>) -> Result<Vec<Sequence>> {
    let sql = format!("{PUBLISHED}{}", include_str!("../../sql/publisher/sequences.sql"));
    connection.ask(&sql, &[publications]).await?.json()
}

/// The connection has no transaction open.
pub async fn read_values(connection: &mut Connection, sequences: &mut [&mut Sequence]) -> Result {
    let sql = "SELECT coalesce(jsonb_object_agg(oid, pg_sequence_last_value(oid)), '{}') FROM pg_class
        WHERE oid = ANY ($1::oid[]) AND (relpersistence = 'p' OR NOT pg_is_in_recovery())";
    for some in sequences.chunks_mut(LOCKED_TOGETHER) {
        let oids: Vec<u32> = some.iter().map(|sequence| sequence.oid).collect();
        let values: HashMap<u32, Option<i64>> = connection.ask(sql, &[&oids]).await?.json()?;
        some.iter_mut().for_each(|sequence| sequence.value = values.get(&sequence.oid).copied().flatten());
    }
    Ok(())
}

/// With the values of those that are needed.
pub async fn needed(connection: &mut Connection, publications: &Vec<String>) -> Result<Vec<Sequence>> {
    let mut all = list(connection, publications).await?;
    let mut needed: Vec<&mut Sequence> =
        all.iter_mut().filter(|sequence| sequence.readable && sequence.reach == Reach::Needed).collect();
    read_values(connection, &mut needed).await?;
    Ok(all)
}
