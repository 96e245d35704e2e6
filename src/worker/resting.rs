//! Copies a subscription's position into its tables whenever its worker exits, since neither a dump nor `pg_upgrade`
//! carries a replication origin.
//!
//! The next session clears the copy before it applies anything. So any snapshot that shows a position has just its rows.
use crate::catalog::registry::Key;
use crate::catalog::{control, extension, origins, progress};
use crate::error::Result;
use crate::pg::{process, report, spi, xact};

pub fn store_at_exit(key: Key) {
    process::at_exit(move || {
        if let Err(error) = xact::attempt(|| store(key)) {
            report::warning(&error.during("storing a subscription's position for pg_upgrade"));
        }
    })
}

fn store(key: Key) -> Result {
    key.with(|entry| entry.worker.is_exiting = true);
    control::dismiss(key, |entry| entry.turns.pids.to_vec())?;
    xact::transaction(|| {
        let Some(position) = origins::position(key)?.known() else { return Ok(()) };
        if !extension::is_installed()? || extension::mismatch()?.is_some() {
            return Ok(());
        }
        // An exiting process cannot be interrupted, so it must not wait.
        spi::execute("LOCK receiver.progress IN ROW EXCLUSIVE MODE NOWAIT", &[])?;
        progress::rest_at(key.id, position)
    })?;
    xact::flush();
    Ok(())
}
