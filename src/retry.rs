//! The one place that decides what an error leads to: another attempt, or parking.
//!
//! Everything is tried again, for ever, since any cause can go away. What differs is what the user is told: `retrying`
//! for what usually passes by itself, `failed` for what needs a person.
use crate::catalog::subscription::{OnError, Subscription};
use crate::error::{Error, Kind};
use crate::settings;
use crate::sqlstate;
use std::time::{Duration, Instant};
use stream::sequence::Fault;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const REPEAT_IN_LOG_AFTER: Duration = Duration::from_secs(300);

/// Whether the fault lies in what a source transaction holds, so that the next one may well succeed.
pub fn is_about_data(error: &Error) -> bool {
    // Cardinality, bad values, constraints, triggers' refusals and slips, syntax, rows too large, and the codes of PL/pgSQL
    // and of the classes that SQL leaves to users.
    let is_users_class = error.code.starts_with(|class: char| matches!(class, '6' | '8' | '9' | 'I'..='W' | 'Y' | 'Z'));
    error.is_any(&[
        sqlstate::class::CASE_NOT_FOUND,
        sqlstate::class::CARDINALITY,
        sqlstate::class::DATA,
        sqlstate::class::CONSTRAINT,
        sqlstate::class::TRIGGERED_CHANGE,
        sqlstate::class::SQL_ROUTINE,
        sqlstate::class::EXTERNAL_ROUTINE,
        sqlstate::class::EXTERNAL_INVOCATION,
        sqlstate::class::CHECK_OPTION,
        sqlstate::SYNTAX_ERROR,
        sqlstate::PROGRAM_LIMIT_EXCEEDED,
    ]) || is_users_class
        || error.is_users_own && !error.passes_by_itself()
}

/// What an error says of the changes that met it.
pub fn fault(subscription: &Subscription, error: &Error) -> Fault {
    if error.passes_by_itself() {
        Fault::Transient
    } else if subscription.on_error == OnError::Park && error.kind == Kind::Local && is_about_data(error) {
        Fault::Parkable
    } else {
        Fault::Other
    }
}

/// Whether a row may have been refused only because the schema here is not the one that the publisher had for it.
pub fn may_be_outdated(subscription: &Subscription, error: &Error) -> bool {
    // A missing column, or an enum label that was added in the same transaction.
    let is_about_schema = error.is_any(&[sqlstate::UNDEFINED_COLUMN, sqlstate::UNSAFE_NEW_ENUM_VALUE_USAGE]);
    // Our own refusals for the order of parked transactions have nothing to do with the schema.
    let is_about_turn = error.code == sqlstate::INTEGRITY_CONSTRAINT_VIOLATION && !error.is_users_own;
    subscription.polls_schema()
        && (error.kind == Kind::Local && is_about_data(error) && !is_about_turn || is_about_schema)
}

/// Whether a row may have been refused for an object that one of its values names, and that could be created.
pub fn lacks_named_object(subscription: &Subscription, error: &Error) -> bool {
    let is_undefined = error.kind == Kind::Local
        && error.is_any(&[
            sqlstate::UNDEFINED_TABLE,
            sqlstate::UNDEFINED_FUNCTION,
            sqlstate::UNDEFINED_OBJECT,
            sqlstate::INVALID_SCHEMA_NAME,
        ]);
    is_undefined && subscription.follows_schema() && subscription.create_tables
}

/// Whether the stream can go on after this has ended work on a second connection: a lock, a lack of connections or a
/// right that has been taken away there does not concern the one that is open.
pub fn spares_stream(error: &Error) -> bool {
    matches!(error.kind, Kind::Publisher | Kind::Network | Kind::Timeout)
}

/// Whether the publisher has refused a connection because it is shutting down, or has yet to start.
pub fn is_shutting_down(error: &Error) -> bool {
    error.kind == Kind::Publisher && error.code == sqlstate::CANNOT_CONNECT_NOW
}

/// Whether a schema change has given up waiting for its lock.
pub fn was_locked_out(error: &Error) -> bool {
    error.kind == Kind::Local && error.code == sqlstate::LOCK_NOT_AVAILABLE
}

/// Whether a new snapshot of the publisher would do.
pub fn was_rewritten(error: &Error) -> bool {
    error.kind == Kind::Publisher && error.code == sqlstate::SERIALIZATION_FAILURE
}

/// Whether only a new process can get past this: PL/pgSQL keeps a trigger's plans when a column's type changes.
pub fn needs_new_process(error: &Error) -> bool {
    error.kind == Kind::Local && error.code == sqlstate::DATATYPE_MISMATCH
}

/// Whether the stream should start again at once, with its values in text.
pub fn needs_text(error: &Error) -> bool {
    // A publisher that has no binary form for a value says so with "undefined function".
    error.kind == Kind::NeedsText || error.kind == Kind::Publisher && error.code == sqlstate::UNDEFINED_FUNCTION
}

/// As `receiver.sessions` shows it.
pub fn end_reason(error: &Error) -> &'static str {
    match error.kind {
        Kind::Network if error.code == sqlstate::UNABLE_TO_ESTABLISH_CONNECTION => "unreachable",
        Kind::Network => "connection_lost",
        Kind::Timeout => "timeout",
        Kind::Ended => "stream_ended",
        Kind::Publisher => "publisher_error",
        Kind::Protocol => "protocol_error",
        Kind::Gap => "gap",
        Kind::Setup => "setup",
        Kind::Local => "apply_error",
        Kind::Reconnect | Kind::NeedsText | Kind::NeedsCommitted | Kind::Unanswered => "restarted",
    }
}

/// Gives the server's terser errors a way out.
pub fn advise(error: Error) -> Error {
    match (error.kind, error.code.as_str()) {
        _ if error.hint.is_some() && error.code != sqlstate::DEADLOCK_DETECTED => error,
        (Kind::Local, sqlstate::DISK_FULL) => {
            error.hint("Free disk space on this server. Nothing is lost, and the subscription goes on by itself.")
        }
        (Kind::Publisher, sqlstate::UNDEFINED_OBJECT) if error.message.contains("publication") => error.hint(
"The stream is at a point where it did not exist. Name the earlier publications until the stream has caught up. Or, to give up all rows here for the publisher's, call receiver.resync.",
),
(Kind::Local, sqlstate::DEADLOCK_DETECTED) => {
            error.hint("The batch is tried again. To avoid this, keep local sessions from locking replicated rows.")
        }
        (Kind::Local, _) if is_about_data(&error) => error.hint(
            "Remove the cause and the subscription goes on by itself. on_error => 'park' sets the transaction aside, and loses nothing.",
        ),
        _ => error,
    }
}

#[derive(Default)]
pub struct Backoff {
    failures: u32,
    logged: Option<(String, Instant)>,
}

impl Backoff {
    /// Things went well for a while.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    pub fn next_pause(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        FIRST_PAUSE.saturating_mul(1 << (self.failures - 1).min(20)).min(settings::max_retry_interval())
    }

    /// False for a repeat of what was logged a short while ago. Process IDs and positions do not make it news.
    pub fn is_news(&mut self, error: &Error) -> bool {
        let text =
            format!("{} {:?}", error.message.replace(|character: char| character.is_ascii_digit(), ""), error.lsn);
        let is_news =
            self.logged.as_ref().is_none_or(|(last, at)| *last != text || at.elapsed() >= REPEAT_IN_LOG_AFTER);
        if is_news {
            self.logged = Some((text, Instant::now()));
        }
        is_news
    }
}
