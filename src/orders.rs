//! What a background process of ours is started to do.
use crate::catalog::registry::Key;
use crate::error::Result;
use crate::pg::process::{self, Child};
use serde::{Deserialize, Serialize};

/// Fields have no names because the server passes on no more than 128 bytes.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Launch,
    Discover,
    Receive,
    /// Copy the tables that wait, beside the stream.
    Copy,
    /// Bring the objects that the stream does not.
    Objects,
    /// Compare the tables that are in doubt, or whose turn it is.
    Audit,
    /// See to a move that has been prepared, or has not committed.
    Tend,
    /// See to what the worker cannot just now.
    Monitor,
    /// Roll back the transactions that are prepared here, for `unsubscribe`.
    RollBack,
    /// Help with a copy: the lane, how many there are, and the snapshot's name and LSN. With no name, build its indexes.
    Parts(usize, usize, String, u64),
    /// Help to apply: the lane, and the mailbox's address.
    Apply(usize, u32),
}

pub struct Orders {
    pub key: Key,
    /// The subscription's worker when the process was asked for. A helper serves no other.
    pub leader: i32,
    pub task: Task,
}

impl Orders {
    pub fn parse(text: &str) -> Result<Orders> {
        let (database, id, leader, task) = serde_json::from_str(text)?;
        Ok(Orders { key: Key { database, id }, leader, task })
    }
}

pub fn spawn(key: Key, name: &str, task: Task) -> Result<Child> {
    let kind = match task {
        Task::Launch | Task::Discover => "discovery",
        Task::Receive => "worker",
        Task::Copy | Task::Objects | Task::Tend | Task::Parts(..) => "copier",
        Task::Audit => "auditor",
        Task::Apply(..) => "applier",
        Task::Monitor | Task::RollBack => "monitor",
    };
    Child::spawn(kind, name, &serde_json::to_string(&(key.database, key.id, key.with(|entry| entry.worker.pid), task))?)
}

pub fn register_launcher() {
    process::register("launcher", &serde_json::json!([0, 0, 0, Task::Launch]).to_string())
}
