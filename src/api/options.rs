//! Checks and stores the arguments of `subscribe` and `alter`.
use crate::catalog::features;
use crate::catalog::registry::MAX_WORKERS;
use crate::catalog::subscription::{self, OnConflict, Subscription};
use crate::database::{self, publication};
use crate::error::{Error, Result};
use crate::pg::call::Call;
use crate::pg::{origin, spi};
use crate::publisher::{Publisher, catalog, exclusion, position, replication};
use crate::row::{Param, record};
use serde_json::{Map, Value};

const CHOICES: [(&str, &[&str]); 6] = [
    ("objects", &["needed", "all"]),
    ("format", &["pgoutput", "raw"]),
    ("on_conflict", &["stop", "remote_wins", "local_wins", "latest_wins"]),
    ("on_error", &["stop", "park"]),
    ("origin", &["any", "none"]),
    ("unreviewed", &["withhold", "pass"]),
];

pub fn require_choices(call: &Call) -> Result {
    for (option, choices) in CHOICES {
        if let Some(value) = call.text(option).filter(|value| !choices.contains(value)) {
            return Err(Error::argument(
                format!("invalid value for {option}: \"{value}\""),
                format!("Choose one of: {}.", choices.join(", ")),
            ));
        }
    }
    Ok(())
}

/// As an array literal. One that is given as plain text is the name of one publication.
pub fn publications(call: &Call) -> Option<String> {
    let given = call.text("publications")?.trim();
    if given.starts_with(['{', '[']) { Some(given.into()) } else { vec![given].to_text() }
}

/// The patterns of `exclude`, once they are known to be sound.
pub fn exclusion(call: &Call) -> Result<Vec<String>> {
    let patterns = spi::column("SELECT coalesce(unnest, '') FROM unnest($1::text[])", &[&call.text("exclude")])?;
    exclusion::expression(&patterns).map(|_| patterns)
}

/// The arguments that are not NULL, as `jsonb_populate_record` takes them.
pub fn given(call: &Call) -> Result<Map<String, Value>> {
    require_choices(call)?;
    if call.optional::<i64>("decoders")?.is_some_and(|count| !(0..=MAX_WORKERS as i64).contains(&count)) {
        return Err(Error::argument(
            format!("decoders must be from 0 to {MAX_WORKERS}"),
            "Each takes a connection and a replication slot on the publisher, while there is a backlog.",
        ));
    }
    for option in ["apply_workers", "copy_workers"] {
        if call.optional::<i64>(option)?.is_some_and(|count| !(1..=MAX_WORKERS as i64).contains(&count)) {
            return Err(Error::argument(
                format!("{option} must be from 1 to {MAX_WORKERS}"),
                "Each is a background worker, within max_worker_processes.",
            ));
        }
    }
    let sql = "SELECT $1::interval NOT BETWEEN '0' AND '10 years', array_ndims($2::text[]) > 1 OR EXISTS (SELECT FROM unnest($2::text[]) p WHERE coalesce(p, '') = ''),
        jsonb_typeof($3::jsonb) <> 'object', $4::interval NOT BETWEEN '0' AND '10 years',
        pg_size_bytes($5) < 0, $6::interval NOT BETWEEN '1 s' AND '10 years'";
    exclusion(call)?;
    record! { struct Faults { delay: bool, publications: bool, options: bool, audit: bool, rate: bool, age: bool } }
    let faults: Faults = spi::one(
        sql,
        &[
            &call.text("apply_delay"),
            &publications(call),
            &call.text("plugin_options"),
            &call.text("audit"),
            &call.text("copy_rate"),
            &call.text("max_snapshot_age"),
        ],
    )?
    .read()?;
    let complaints = [
        (
            faults.audit,
            "audit must be from 0 to 10 years",
            "Give an interval such as '1 day', or '0' to compare only tables in doubt.",
        ),
        (
            faults.rate,
            "copy_rate cannot be negative",
            "Give the size to read in a second, such as '20MB', or '0' for no limit.",
        ),
        (faults.age, "max_snapshot_age must be from 1 second to 10 years", "Give an interval such as '10 min'."),
        (faults.delay, "apply_delay must be from 0 to 10 years", "Give an interval such as '1 hour'."),
        (
            faults.publications,
            "publications must be a list of names",
            "Write one as 'first', and several as '{first,second}'.",
        ),
        (faults.options, "plugin_options must be a JSON object", "Write it as '{\"option\": \"value\"}'."),
    ];
    if let Some((_, message, hint)) = complaints.iter().find(|(holds, ..)| *holds) {
        return Err(Error::argument(*message, *hint));
    }
    let value = |name: &str, text: &str| match name {
        "plugin_options" => serde_json::from_str(text),
        "publications" => Ok(publications(call).into()),
        _ => Ok(text.into()),
    };
    let given = call.0.iter().filter_map(|(name, text)| Some((name, text.as_deref()?)));
    given.map(|(name, text)| Ok((name.clone(), value(name, text)?))).collect()
}

/// What needs no connection.
pub fn check_here(subscription: &Subscription) -> Result {
    let slot = &subscription.slot_name;
    if slot.is_empty()
        || slot.len() > 63
        || !slot.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_')
    {
        return Err(Error::argument(
            format!("\"{slot}\" cannot be the name of a replication slot"),
            "Give a slot_name of up to 63 lower-case letters, digits and underscores.",
        ));
    }
    let is_twin = |other: &Subscription| {
        other.id != subscription.id && (&other.slot_name, &other.conninfo) == (slot, &subscription.conninfo)
    };
    if let Some(twin) = Subscription::all()?.into_iter().find(is_twin) {
        return Err(subscription::slot_exists(slot).detail(format!("It belongs to subscription \"{}\".", twin.name)));
    }
    features::require_compatible(subscription, &[])?;
    if !subscription.exclude.is_empty() {
        subscription.require_catalog("exclude tables")?;
    }
    if subscription.two_phase && spi::one("SELECT current_setting('max_prepared_transactions') = '0'", &[])?.flag() {
        return Err(Error::setup(
            "two_phase needs max_prepared_transactions on this server",
            "Set it to the publisher's value or more, and restart.",
        ));
    }
    if subscription.brings_all() {
        subscription.require_superuser("bring all objects")?;
        if !subscription.create_tables {
            return Err(Error::argument("objects => 'all' creates tables too", "Leave create_tables on."));
        }
    }
    match (subscription.stream().has_publications, subscription.publications.is_empty()) {
        (true, true) => Err(Error::argument(
            "no publication is named",
            "Name at least one, as in '{shop}'. On the publisher: CREATE PUBLICATION shop FOR ALL TABLES.",
        )),
        (false, false) => Err(Error::argument(
            "a raw stream has no publications",
            "Leave publications out, or use format => 'pgoutput'.",
        )),
        _ if subscription.on_conflict == OnConflict::LatestWins && !origin::tracks_commit_times() => {
            Err(subscription::needs_commit_times())
        }
        _ => Ok(()),
    }
}

pub fn require_same_locale(subscription: &Subscription) -> Result {
    database::locale::difference(&mut Publisher::of(subscription)?.sql()?)?.map_or(Ok(()), Err)
}

/// With `is_new`, also that the slot is there, or not, as `create_slot` expects.
pub fn check_there(subscription: &Subscription, is_new: bool) -> Result {
    let mut walsender = Publisher::of(subscription)?.replication().map_err(|error| match error.message.contains("max_wal_senders") {
        true => error.hint("On the publisher, set wal_level = logical and max_wal_senders above the number in use, and restart it."),
        false => error,
    })?;
    if let Some(level) = replication::show(&mut walsender, "wal_level")?.filter(|level| level != "logical") {
        return Err(Error::setup(
            format!("wal_level is {level} on the publisher, and has to be logical"),
            "Run ALTER SYSTEM SET wal_level = logical there, and restart it.",
        ));
    }
    let major = walsender.server_major();
    if major < 14 && subscription.reads_catalog() {
        return Err(Error::setup(
            format!("the publisher is PostgreSQL {major}"),
            "pg_receiver needs 14 or later there.",
        ));
    }
    if subscription.brings_all() {
        database::require_readable(&walsender)?;
        if Publisher::of(subscription)?.is_this_database(&replication::identify(&mut walsender)?)? {
            return Err(subscription::feeds_itself("this database cannot be cloned into itself"));
        }
        Publisher::loopback()?.sql()?;
        if is_new {
            require_same_locale(subscription)?;
        }
    }
    for (option, is_on, least) in [("failover", subscription.failover, 17), ("two_phase", subscription.two_phase, 15)] {
        if is_on && major < least {
            return Err(Error::argument(
                format!("{option} needs a publisher of version {least} or later, not {major}"),
                format!("Leave {option} out."),
            ));
        }
    }
    if subscription.start_lsn.known().is_some() {
        let end = position::end(subscription, None)?;
        if subscription.start_lsn > end {
            return Err(Error::argument(
                format!("start_lsn {} is past the end of the publisher's log, {end}", subscription.start_lsn),
                "Every change until then would be dropped. Give a position that the publisher has reached.",
            ));
        }
    }
    if !subscription.speaks_sql() {
        return Ok(());
    }
    if subscription.stream().has_publications {
        // The worker makes that of a clone.
        let mut named = subscription.publications.clone();
        named.retain(|name| Some(name) != publication::own(subscription));
        let mut publisher = Publisher::of(subscription)?.sql()?;
        catalog::require_publications(&mut publisher, &named)?;
        if subscription.on_conflict == OnConflict::LatestWins {
            for table in catalog::published(&mut publisher, &named)? {
                features::require_compatible(subscription, &features::of_table(subscription, &table.name)?)?;
            }
        }
    }
    let name = &subscription.slot_name;
    let plugin = &subscription.plugin;
    match (catalog::slot(&mut walsender, name)?, subscription.create_slot) {
        _ if !is_new => Ok(()),
        (Some(_), true) => Err(subscription::slot_exists(name)),
        (None, false) => Err(Error::setup(
            format!("replication slot \"{name}\" does not exist on the publisher"),
            "Create it there, or leave create_slot on.",
        )),
        (Some(slot), false)
            if !slot.is_in_this_database
                || subscription.stream().has_publications
                    && !["pgoutput", "pg_receiver", plugin].contains(&slot.plugin.as_str()) =>
        {
            Err(Error::setup(
                format!("replication slot \"{name}\" is not a {plugin} slot of the database in the conninfo"),
                "Name another slot_name.",
            ))
        }
        (None, true) if plugin != "pgoutput" => match replication::show(&mut walsender, "output_plugin_libraries")? {
            Some(allowed) if !allowed.contains(plugin.as_str()) => Err(Error::setup(
                format!("the publisher's output_plugin_libraries does not list {plugin}"),
                replication::plugin_advice(plugin),
            )),
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}
