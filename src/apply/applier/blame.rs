//! Gives an error its table, key and LSN.
use super::Applier;
use crate::apply::binding::Announced;
use crate::apply::render;
use crate::catalog::mapping::Mapping;
use crate::error::Error;
use crate::pg::{text, xact};
use stream::message::Message;

impl Applier {
    /// Says where in `message` an error arose. Comes after the abort and before `roll_back`.
    pub fn locate(&self, mut error: Error, message: Option<&[u8]>) -> Error {
        let Some(lsn) = self.current.at.lsn() else { return error };
        error.lsn = Some(lsn);
        let name =
            |id: &u32| self.relations.announced(*id).map_or_else(|| id.to_string(), |table| table.name.to_string());
        if let Some(table) = error.remote_table.as_ref().map(name) {
            return error.during(format!(
                "checking the deferrable constraints of table {table}, in the source transaction that commits at {lsn}"
            ));
        }
        let (doing, key) = match Message::parse(message.unwrap_or_default()) {
            Ok(Message::Change { relation, change }) => {
                let key = |table: &Announced| {
                    if self.subscription.has_mask {
                        return None;
                    }
                    let show = || render::key_text(table, change.identity());
                    xact::transaction(|| Ok((!Mapping::of(self.subscription.id, &table.name)?.may_hide()).then(show)))
                        .ok()?
                };
                (
                    format!("{} on table {}", change.verb(), name(&relation)),
                    self.relations.announced(relation).and_then(key),
                )
            }
            Ok(Message::Truncate { relations, .. }) => {
                (format!("TRUNCATE of {}", crate::row::list(&relations, name)), None)
            }
            Ok(Message::Sql(sql)) => ("a statement".into(), Some(text::decode(text::clip(sql, 300)))),
            Ok(Message::Logical { .. }) => ("a schema change".into(), None),
            _ => ("changes".into(), None),
        };
        error.key = key;
        error.during(format!("applying {doing}, in the source transaction that commits at {lsn}"))
    }
}
