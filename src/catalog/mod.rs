//! What the extension keeps: its tables, which last, and shared memory, which says what is happening now.
pub mod column_history;
pub mod columns;
pub mod control;
pub mod declared;
pub mod due;
pub mod extension;
pub mod features;
pub mod format;
pub mod history;
pub mod life;
pub mod mapping;
pub mod moves;
pub mod origins;
pub mod owners;
pub mod policy;
pub mod prepared;
pub mod progress;
pub mod proof;
pub mod registry;
pub mod review;
pub mod roles;
pub mod secrets;
pub mod sources;
pub mod stamps;
pub mod subscription;
pub mod sweep;
pub mod table_counts;
pub mod tables;
mod tally;
pub mod watch;

/// Serde for an LSN that JSON holds as text, or as null.
pub(crate) mod lsn_text {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
    use stream::Lsn;

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Lsn, D::Error> {
        Option::<String>::deserialize(from)?.map_or(Ok(Lsn::NONE), |text| text.parse().map_err(D::Error::custom))
    }

    pub fn serialize<S: Serializer>(lsn: &Lsn, to: S) -> Result<S::Ok, S::Error> {
        lsn.known().map(|lsn| lsn.to_string()).serialize(to)
    }
}

/// Serde for a phase, by its stored name.
pub(crate) mod phase_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use stream::life::Phase;

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Phase, D::Error> {
        let name = String::deserialize(from)?;
        Phase::ALL.into_iter().find(|phase| phase.name() == name).ok_or_else(|| D::Error::custom("an unknown phase"))
    }

    pub fn serialize<S: Serializer>(phase: &Phase, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(phase.name())
    }
}
