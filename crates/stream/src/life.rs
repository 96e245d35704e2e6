//! A table's life: its phases, and the one table of transitions between them.
//!
//! Several processes work on a table, each from what it last read. An event that voids their work starts a new
//! generation, and what they then report of the old one is refused.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Waiting,
    Copying,
    Indexing,
    /// Its rows are in. What the stream brought meanwhile is still in the stash.
    Copied,
    /// The stream is applied to it, but has not yet reached the snapshot of its copy.
    CatchingUp,
    Ready,
    Unpublished,
}

impl Phase {
    pub const ALL: [Phase; 7] = [
        Phase::Waiting,
        Phase::Copying,
        Phase::Indexing,
        Phase::Copied,
        Phase::CatchingUp,
        Phase::Ready,
        Phase::Unpublished,
    ];

    /// As it is stored.
    pub fn name(self) -> &'static str {
        match self {
            Phase::Waiting => "waiting",
            Phase::Copying => "copying",
            Phase::Indexing => "indexing",
            Phase::Copied => "copied",
            Phase::CatchingUp => "catching_up",
            Phase::Ready => "ready",
            Phase::Unpublished => "unpublished",
        }
    }

    /// Whether the stream's changes go to the table, rather than to the stash.
    pub fn is_live(self) -> bool {
        matches!(self, Phase::CatchingUp | Phase::Ready)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Its copy has been cut into parts.
    Planned,
    /// It is to have no copy.
    CopySkipped,
    RowsCopied,
    Indexed,
    StashReplayed,
    CaughtUp,
    /// `repair` or `retry_parked` is about to write its rows.
    Rewritten,
    /// By `resync`, or because the stream has left out changes.
    CopyWanted,
    Left,
    Returned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life {
    pub phase: Phase,
    pub generation: i64,
}

impl Life {
    /// What the table's life is after `event`, from a process that last saw it as `seen`. `None` refuses the event.
    pub fn after(self, event: Event, seen: Life) -> Option<Life> {
        use Phase::*;
        let go_on = |phase: Phase| (seen.generation == self.generation).then_some(Life { phase, ..self });
        let start_anew = |phase: Phase| Some(Life { phase, generation: self.generation + 1 });
        match (self.phase, event) {
            (Waiting | Copying, Event::Planned) => go_on(Copying),
            (Waiting | Copying, Event::CopySkipped) => go_on(Indexing),
            (Copying, Event::RowsCopied) => go_on(Indexing),
            (Indexing, Event::Indexed) => go_on(Copied),
            (Copied, Event::StashReplayed) => go_on(CatchingUp),
            (CatchingUp, Event::CaughtUp) => go_on(Ready),
            (CatchingUp | Ready | Unpublished, Event::Rewritten) => go_on(self.phase),
            (Unpublished, Event::Returned) => go_on(Ready),
            // Another copy is never wrong, whatever its sender has missed.
            (_, Event::CopyWanted) => start_anew(Waiting),
            (_, Event::Left) if seen.generation == self.generation => start_anew(Unpublished),
            _ => None,
        }
    }
}
