//! One error type for what the local server, the publisher and this extension report.
use crate::sqlstate;
use std::fmt;
use stream::Lsn;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Where an error came from. `retry` decides what follows from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Raised by this server, or by us about what it holds.
    #[default]
    Local,
    /// The publisher answered with an error.
    Publisher,
    Network,
    Timeout,
    /// The publisher ended the stream in order.
    Ended,
    Protocol,
    /// Going on would skip changes.
    Gap,
    /// A setting, option or table has to be put right.
    Setup,
    /// No fault: the stream has to start again with other options.
    Reconnect,
    /// A table's values cannot be taken in binary.
    NeedsText,
    /// A transaction with a savepoint cannot be taken while it is in progress.
    NeedsCommitted,
    /// No fault: the work is to be done again once the publisher has answered a question.
    Unanswered,
}

#[derive(Clone, Debug)]
pub struct Error(Box<Report>);

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub kind: Kind,
    /// SQLSTATE.
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// What was being done, with no row contents.
    pub context: Option<String>,
    pub key: Option<String>,
    /// The commit of the source transaction at fault.
    pub lsn: Option<Lsn>,
    /// The OID of the publisher's table at fault, where that need not be the one that was changed last.
    pub remote_table: Option<u32>,
    /// A table that is unlike its source, and that a person has to see to.
    pub differing_table: Option<i32>,
    /// A published column that its table here lacks.
    pub missing_column: Option<String>,
    /// A trigger or function raised it in its own words, under a code of its own choosing.
    pub is_users_own: bool,
    /// The server's function that raised it, which unlike the message is in no user's language.
    pub routine: String,
}

impl Error {
    pub fn coded(kind: Kind, code: &str, message: impl Into<String>) -> Error {
        Error(Box::new(Report { kind, code: code.into(), message: message.into(), ..Report::default() }))
    }

    pub fn new(kind: Kind, message: impl Into<String>) -> Error {
        let code = match kind {
            Kind::Network | Kind::Timeout | Kind::Ended => sqlstate::CONNECTION_FAILURE,
            Kind::Protocol => sqlstate::PROTOCOL_VIOLATION,
            _ => sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE,
        };
        Error::coded(kind, code, message)
    }

    pub fn setup(message: impl Into<String>, hint: impl Into<String>) -> Error {
        Error::new(Kind::Setup, message).hint(hint)
    }

    pub fn argument(message: impl Into<String>, hint: impl Into<String>) -> Error {
        Error::coded(Kind::Setup, sqlstate::INVALID_PARAMETER_VALUE, message).hint(hint)
    }

    pub fn protocol(message: impl fmt::Display) -> Error {
        Error::new(Kind::Protocol, format!("malformed message from the publisher: {message}"))
            .hint("Check that the slot's output plugin matches the subscription's format.")
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Error {
        self.detail = Some(detail.into());
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Error {
        self.hint = Some(hint.into());
        self
    }

    /// Keeps the innermost context.
    pub fn during(mut self, context: impl Into<String>) -> Error {
        self.context.get_or_insert_with(|| context.into());
        self
    }

    /// Whether it has one of these codes, or is of one of these classes.
    pub fn is_any(&self, codes: &[&str]) -> bool {
        codes.iter().any(|code| self.code.starts_with(code))
    }

    /// Whether another attempt may succeed with nobody's help.
    pub fn passes_by_itself(&self) -> bool {
        match self.kind {
            Kind::Network
            | Kind::Timeout
            | Kind::Ended
            | Kind::Reconnect
            | Kind::NeedsText
            | Kind::NeedsCommitted
            | Kind::Unanswered => true,
            Kind::Protocol | Kind::Gap | Kind::Setup => false,
            // A trigger may choose any code, and asks for another attempt with the usual ones.
            _ if self.is_users_own => self.is_any(&[
                sqlstate::SERIALIZATION_FAILURE,
                sqlstate::DEADLOCK_DETECTED,
                sqlstate::DISK_FULL,
                sqlstate::OUT_OF_MEMORY,
                sqlstate::LOCK_NOT_AVAILABLE,
                sqlstate::QUERY_CANCELED,
            ]),
            // Lost connections, deadlocks, exhausted resources, objects in use, shutdowns, timeouts and cancels.
            Kind::Local | Kind::Publisher => {
                self.is_any(&[
                    sqlstate::class::CONNECTION,
                    sqlstate::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
                    sqlstate::class::ROLLBACK,
                    sqlstate::class::RESOURCES,
                    sqlstate::OBJECT_IN_USE,
                    sqlstate::LOCK_NOT_AVAILABLE,
                    sqlstate::class::OPERATOR_INTERVENTION,
                ]) && self.code != sqlstate::CONFIGURATION_LIMIT_EXCEEDED
            }
        }
    }

    /// Whether the message has this name or value in quotation marks, of whatever language.
    pub fn quotes(&self, word: &str) -> bool {
        let is_mark = |next: Option<char>| next.is_some_and(|next| "\"«»„“”「」?".contains(next));
        let is_quoted = |(at, _): (usize, &str)| {
            is_mark(self.message[..at].trim_end().chars().next_back())
                && is_mark(self.message[at + word.len()..].trim_start().chars().next())
        };
        self.message.match_indices(word).any(is_quoted)
    }

    /// The same error, less whatever may quote a row.
    pub fn without_rows(&self) -> Error {
        let mut public = self.clone();
        public.detail = None;
        public.key = None;
        let may_quote_value = match self.kind {
            // The parser and the input functions quote what they cannot read.
            Kind::Local | Kind::Publisher
                if self.is_any(&[sqlstate::class::DATA, sqlstate::class::PLPGSQL, sqlstate::SYNTAX_ERROR]) =>
            {
                true
            }
            // A value can become a name or a statement, so only these are known to be free of them.
            Kind::Local => {
                let is_ddl = self.context.as_deref().is_some_and(|context| context.starts_with("running "));
                !is_ddl
                    && !self.is_any(&[
                        sqlstate::class::CONNECTION,
                        sqlstate::class::CARDINALITY,
                        sqlstate::class::CONSTRAINT,
                        sqlstate::class::TRANSACTION_STATE,
                        sqlstate::class::ROLLBACK,
                        sqlstate::INSUFFICIENT_PRIVILEGE,
                        sqlstate::class::RESOURCES,
                        sqlstate::class::PROGRAM_LIMIT,
                        sqlstate::class::PREREQUISITE_STATE,
                        sqlstate::class::OPERATOR_INTERVENTION,
                        sqlstate::class::SYSTEM,
                    ])
            }
            _ => false,
        };
        if self.is_users_own || may_quote_value {
            public.message = format!("a value was refused (SQLSTATE {})", self.code);
        }
        if self.is_users_own {
            public.hint = None;
        }
        public
    }
}

impl std::ops::Deref for Error {
    type Target = Report;

    fn deref(&self) -> &Report {
        &self.0
    }
}

impl std::ops::DerefMut for Error {
    fn deref_mut(&mut self) -> &mut Report {
        &mut self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        let parts = [("CONTEXT", &self.context), ("HINT", &self.hint), ("KEY", &self.key), ("DETAIL", &self.detail)];
        parts.iter().try_for_each(|(label, part)| part.iter().try_for_each(|text| write!(f, "\n{label}: {text}")))
    }
}

impl From<stream::Malformed> for Error {
    fn from(malformed: stream::Malformed) -> Error {
        match malformed {
            stream::Malformed::StreamedSubtransaction => Error::new(Kind::NeedsCommitted, malformed.to_string()),
            _ => Error::protocol(malformed),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::coded(Kind::Local, sqlstate::INVALID_JSON_TEXT, format!("unexpected JSON: {error}"))
    }
}
