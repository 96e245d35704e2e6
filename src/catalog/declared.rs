//! The subscription named `default`, which postgresql.conf declares. All that sets it apart from the others is here.
use super::format::Format;
use super::secrets;
use super::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::{role, shared, spi, text};
use crate::settings;
use serde_json::json;

pub fn follow_settings() -> Result {
    let existing = Subscription::by_name("default")?;
    let Some(declared) = settings::declared().filter(|declared| declared.database == shared::database_name()) else {
        // Its position is kept, so that it goes on without a gap if it is declared again.
        let Some(old) = existing.filter(|old| old.declared && !old.conninfo.is_empty()) else { return Ok(()) };
        spi::execute("UPDATE receiver.subscription SET conninfo = '' WHERE id = $1::integer", &[&old.id])?;
        return old.set_started(false);
    };
    if existing.as_ref().is_some_and(|old| !old.declared) {
        return Err(Error::setup(
            "a subscription named \"default\" has been made with receiver.subscribe",
            "Unsubscribe it, or empty pg_receiver.conn_string.",
        ));
    }
    let publications = text::split_names(&declared.publications).ok_or_else(|| {
        Error::setup("pg_receiver.publications is not a list of names", "Separate the names with commas.")
    })?;
    let stream = if declared.raw { Format::Raw } else { Format::Pgoutput }.traits();
    let format = stream.name;
    let Some(old) = existing else {
        let given = json!({
            "conninfo": declared.conninfo, "publications": publications, "slot_name": declared.slot_name, "format": format, "declared": true,
        });
        return Subscription::draft("default", role::current(), serde_json::from_value(given)?)?
            .insert()?
            .set_started(true);
    };
    let sql = "UPDATE receiver.subscription
        SET conninfo = $1, publications = $2::text[], slot_name = $3, format = $4, plugin = CASE format WHEN $4 THEN plugin ELSE $5 END
        WHERE name = 'default' AND ($6::boolean OR (publications, slot_name, format) <> ($2::text[], $3, $4)) RETURNING true";
    let has_moved = old.conninfo != declared.conninfo;
    let conninfo = secrets::seal(&declared.conninfo)?;
    let plugin = stream.default_plugin;
    if !spi::one(sql, &[&conninfo, &publications, &declared.slot_name, &format, &plugin, &has_moved])?.flag() {
        return Ok(());
    }
    // One that was stopped by a call stays stopped.
    Subscription::named("default")?.set_started(old.started || old.conninfo.is_empty())
}

impl Subscription {
    /// Whether its slot may have been there before it, and is then used as it stands, with no copy.
    pub fn adopts_slot(&self) -> bool {
        self.declared
    }

    /// Whether its slot is made, checked and dropped by the user's calls, rather than as the settings come and go.
    pub fn is_made_by_call(&self) -> bool {
        !self.declared
    }

    /// An error while the settings no longer say where its publisher is.
    pub fn require_startable(&self) -> Result {
        if self.declared && self.conninfo.is_empty() {
            return Err(Error::setup(
                "subscription \"default\" is no longer declared",
                "Set pg_receiver.conn_string, and reload.",
            ));
        }
        Ok(())
    }

    /// `is_given` says whether `alter` has been given an option.
    pub fn require_alterable(&self, is_given: impl Fn(&str) -> bool) -> Result {
        match ["conninfo", "publications", "slot_name", "format"].into_iter().find(|option| is_given(option)) {
            Some(option) if self.declared => Err(Error::setup(
                format!("the {option} of subscription \"default\" is set in postgresql.conf"),
                "Change it there, and reload.",
            )),
            _ => Ok(()),
        }
    }

    pub fn require_removable(&self, drop_slot: bool) -> Result {
        if self.declared && !self.conninfo.is_empty() {
            return Err(Error::setup(
                "subscription \"default\" is declared in postgresql.conf",
                "Empty pg_receiver.conn_string and reload first; or use receiver.stop.",
            ));
        }
        if self.declared && drop_slot {
            let hint =
                format!("Drop slot {} on the publisher, then unsubscribe with drop_slot => false.", self.slot_name);
            return Err(Error::setup("the publisher of subscription \"default\" is no longer known", hint));
        }
        Ok(())
    }
}
