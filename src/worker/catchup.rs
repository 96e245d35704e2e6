//! Reads a backlog by ranges, which decoders work on side by side, and moves the subscription's own slot on meanwhile.
//!
//! [`Ranges`] says what is read when. Any error only ends this, and the walsender takes over where it has come to.
use crate::background::{self, Background};
use crate::catalog::progress;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::{self, Connection, Waiting};
use crate::pg::process::{self, Ready};
use crate::pg::tempfile::TempFile;
use crate::pg::text::literal;
use crate::publisher::Publisher;
use crate::publisher::decoder::{self, Decoder, Outlook, Progress, refusal};
use crate::publisher::replication::{self, System, Wire};
use crate::row::first;
use crate::{failpoint, settings};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::ranges::{Limits, Ranges};
use stream::sequence::Sequencer;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Advancing the slot reads the log once more, and takes at most one part in this many of the time.
const ADVANCE_PARTS: u32 = 10;
const REOPEN_AFTER: Duration = Duration::from_secs(30);
/// A reader that wakes for each of the decoder's small writes slows both sides.
const REFILL: Duration = Duration::from_millis(1);
/// How long the walsender that has handed over may take to let go of the slot.
const SLOT_RELEASE: Duration = Duration::from_secs(5);

/// The decoders, before any range is asked for.
pub struct Prepared {
    outlook: Outlook,
    decoders: Vec<Decoder>,
}

impl Prepared {
    /// How far the slot has been acknowledged.
    pub fn confirmed(&self) -> Lsn {
        self.outlook.confirmed
    }
}

/// It gives the keeper too, or `None` if the backlog is too short.
pub type Preparing = Background<Result<Option<(Connection, Prepared)>>>;

/// As far as the replication protocol can tell, so that a short backlog costs the publisher no SQL.
fn may_be_long(position: Lsn, end: Lsn) -> bool {
    position != Lsn::NONE && Limits::default().are_met(position, position, end)
}

pub fn is_allowed(subscription: &Subscription) -> bool {
    subscription.decoders > 0
        && subscription.stream().has_publications
        && subscription.plugin == "pgoutput"
        && !subscription.two_phase
        && subscription.delay_micros == 0
        // The publisher's commits may be waiting for the walsender's reports.
        && !settings::sync_mode()
}

fn open_decoder(subscription: &Rc<Subscription>, outlook: &Outlook) -> Background<Result<Decoder>> {
    let (subscription, server) = (Rc::clone(subscription), outlook.server.clone());
    Background::new(async move { Decoder::open(&subscription, &server).await })
}

/// Beside the walsender with this process ID, which goes on meanwhile.
pub fn prepare(subscription: &Rc<Subscription>, position: Lsn, walsender: i32) -> Preparing {
    Background::new(connect(Rc::clone(subscription), position, walsender))
}

async fn connect(
    subscription: Rc<Subscription>,
    position: Lsn,
    walsender: i32,
) -> Result<Option<(Connection, Prepared)>> {
    let mut keeper = Publisher::of(&subscription)?.open_replication(Waiting::InBackground).await?;
    if !may_be_long(position, keeper.ask("IDENTIFY_SYSTEM", &[]).await?.read::<System>()?.position) {
        return Ok(None);
    }
    let outlook = Outlook::of(keeper.ask(&Outlook::query(&subscription.slot_name), &[]).await?)?;
    // This shows that the conninfo has led to the server that streams.
    if outlook.active_pid != Some(walsender) {
        return Ok(None);
    }
    Ok(open_decoders(subscription, outlook, position).await?.map(|prepared| (keeper, prepared)))
}

/// Before `keeper` has begun to stream. The log is on disk up to `end`. A slot that is in use, ahead or in need of a change is
/// left to the walsender, whose start sees to that.
pub fn prepare_at_start(
    subscription: &Rc<Subscription>,
    keeper: &mut Connection,
    position: Lsn,
    end: Lsn,
) -> Result<Option<Prepared>> {
    if !is_allowed(subscription) || subscription.failover || !may_be_long(position, end) {
        return Ok(None);
    }
    let Some(outlook) = keeper.one(&Outlook::query(&subscription.slot_name), &[])?.found::<Outlook>()? else {
        return Ok(None);
    };
    let position = progress::to_start_from(position).unwrap_or(outlook.confirmed);
    if outlook.active_pid.is_some() || outlook.confirmed > position {
        return Ok(None);
    }
    let mut opening = Background::new(open_decoders(Rc::clone(subscription), outlook, position));
    process::poll(None, || opening.step().transpose()).map(Option::flatten)
}

async fn open_decoders(subscription: Rc<Subscription>, outlook: Outlook, position: Lsn) -> Result<Option<Prepared>> {
    if !Limits::default().are_met(position, outlook.restart, outlook.flushed) {
        return Ok(None);
    }
    outlook.require_fit()?;
    let count = subscription.decoders.min(outlook.room());
    let mut opening: Vec<_> = (0..count).map(|_| open_decoder(&subscription, &outlook)).collect();
    let mut decoders = Vec::new();
    let mut failure = refusal("the publisher has no slot or connection to spare");
    while !opening.is_empty() {
        background::pause().await;
        opening.retain_mut(|one| {
            one.step()
                .map(|opened| opened.map(|decoder| decoders.push(decoder)).map_err(|error| failure = error))
                .is_none()
        });
    }
    if decoders.is_empty() { Err(failure) } else { Ok(Some(Prepared { outlook, decoders })) }
}

pub struct CatchUp {
    subscription: Rc<Subscription>,
    /// The next walsender. Until then it advances the slot, and says how far the log goes.
    keeper: Connection,
    outlook: Outlook,
    /// When the keeper was asked, if it has yet to answer, and whether to advance the slot too.
    question: Option<(Instant, bool)>,
    look_at: Instant,
    advance_at: Instant,
    options: BTreeMap<String, String>,
    ranges: Ranges,
    /// In the order of their ranges.
    busy: VecDeque<Decoder>,
    /// They take turns, since the slot of one that has no range holds the log back.
    idle: VecDeque<Decoder>,
    opening: Option<Background<Result<Decoder>>>,
    open_at: Instant,
    /// The publisher has no free slot, so the next decoder that is done goes.
    owes_slot: bool,
    is_sending: bool,
    /// A transaction that had written was open in the publisher's database, at some look.
    has_seen_writers: bool,
    /// Of asking for a range. The next read reports it.
    failure: Option<Error>,
}

impl CatchUp {
    /// The slot has not been acknowledged past `from`.
    pub fn start(
        subscription: &Rc<Subscription>,
        keeper: Connection,
        prepared: Prepared,
        from: Lsn,
        wire: Wire,
    ) -> CatchUp {
        let Prepared { outlook, decoders } = prepared;
        let options = replication::plugin_options(subscription, keeper.server_major(), wire);
        let now = Instant::now();
        let mut catch_up = CatchUp {
            subscription: Rc::clone(subscription),
            keeper,
            ranges: Ranges::new(Limits::default(), from, outlook.restart, outlook.flushed),
            has_seen_writers: outlook.has_writers,
            outlook,
            question: None,
            look_at: now + LOOK_EVERY,
            advance_at: now + 2 * LOOK_EVERY,
            options,
            busy: VecDeque::new(),
            idle: decoders.into(),
            opening: None,
            open_at: now + REOPEN_AFTER,
            owes_slot: false,
            is_sending: false,
            failure: None,
        };
        catch_up.assign();
        catch_up
    }

    pub fn decoders(&self) -> usize {
        self.busy.len() + self.idle.len()
    }

    pub fn publisher_lsn(&self) -> Lsn {
        self.outlook.flushed
    }

    /// Whether the ranges may end within a transaction, which the walsender would then send anew.
    pub fn may_end_within_transaction(&self) -> bool {
        self.has_seen_writers
    }

    pub fn is_over(&self) -> bool {
        self.ranges.are_over()
    }

    /// Gives each free decoder a range.
    fn assign(&mut self) {
        while let Some(mut decoder) = self.idle.pop_front() {
            let Some(range) = self.ranges.assign() else {
                self.idle.push_front(decoder);
                break;
            };
            // A range that nobody decodes must not be passed over.
            self.failure = self.failure.take().or(decoder.ask(range, &self.options).err());
            self.busy.push_back(decoder);
        }
    }

    /// Takes what the decoders have sent, in order and up to the memory limit. Returns how many bytes that is.
    pub fn read(&mut self, sequencer: &mut Sequencer<TempFile>) -> Result<usize> {
        self.tend(sequencer.acks.positions().flushed, sequencer.position())?;
        let mut taken = 0;
        while sequencer.has_room()
            && let Some(head) = self.busy.front_mut()
        {
            self.failure.take().map_or(Ok(()), Err)?;
            let before = taken;
            let progress = head.read(|message| {
                taken += message.len();
                sequencer.receive(message, Lsn::NONE, 0)?;
                Ok(taken - before < settings::batch_memory() / 16)
            })?;
            self.is_sending = matches!(progress, Progress::Sending);
            match progress {
                Progress::Done { bytes, restart } => {
                    if !sequencer.is_between_transactions() {
                        return Err(refusal("a range has ended within a transaction"));
                    }
                    self.ranges.finish(bytes, restart).into_iter().for_each(|lsn| sequencer.keepalive(lsn));
                    self.release();
                    failpoint::reach("after_range")?;
                }
                Progress::Sending if taken > before => process::check_interrupts(),
                Progress::Sending | Progress::Decoding => break,
            }
            // A large transaction goes to a file, and makes no backlog that would end this.
            if taken >= settings::batch_memory() / 4 {
                break;
            }
        }
        Ok(taken)
    }

    /// The first decoder is done.
    fn release(&mut self) {
        let Some(decoder) = self.busy.pop_front() else { return };
        if std::mem::take(&mut self.owes_slot) {
            self.look_at = Instant::now() + LOOK_EVERY;
            self.open_at = Instant::now() + REOPEN_AFTER;
        } else if decoder.is_worn() && self.opening.is_none() {
            drop(decoder);
            self.opening = Some(open_decoder(&self.subscription, &self.outlook));
        } else {
            self.idle.push_back(decoder);
        }
        self.assign()
    }

    fn tend(&mut self, flushed: Lsn, position: Lsn) -> Result {
        let now = Instant::now();
        if let Some(opened) = self.opening.as_mut().and_then(Background::step) {
            self.opening = None;
            self.idle.extend(opened);
        }
        if let Some((asked_at, advances)) = self.question {
            if self.keeper.has_answer()? {
                self.question = None;
                let outlook = Outlook::of(first(self.keeper.rows()?))?;
                self.take(outlook, position)?;
                if advances {
                    self.advance_at = now + LOOK_EVERY.max((now - asked_at) * ADVANCE_PARTS);
                }
            } else if now - asked_at >= self.keeper.patience {
                return Err(libpq::silence());
            }
        } else if now + self.haste() >= self.look_at {
            let slot = &self.subscription.slot_name;
            let advances = now >= self.advance_at && flushed > self.outlook.confirmed;
            let advance = if advances { decoder::advance(slot, flushed) } else { String::new() };
            self.keeper.send(&(advance + &Outlook::query(slot)), &[])?;
            self.question = Some((now, advances));
            self.look_at = now + LOOK_EVERY;
        }
        if self.decoders() == 0 && self.opening.is_none() {
            return Err(refusal("the publisher has no slot or connection to spare"));
        }
        self.assign();
        Ok(())
    }

    /// How much sooner than usual to look.
    fn haste(&self) -> Duration {
        match (self.ranges.needs_end(), self.ranges.are_under_way()) {
            (false, _) => Duration::ZERO,
            (true, true) => LOOK_EVERY - LOOK_EVERY / 10,
            (true, false) => LOOK_EVERY,
        }
    }

    fn take(&mut self, outlook: Outlook, position: Lsn) -> Result {
        outlook.require_fit()?;
        if outlook.confirmed > position {
            return Err(refusal("another has moved the slot"));
        }
        self.ranges.extend(outlook.flushed);
        self.has_seen_writers |= outlook.has_writers && !self.ranges.has_streamed();
        self.owes_slot = outlook.free_slots < 1 && self.idle.pop_front().is_none();
        let is_short = self.decoders() < self.subscription.decoders && self.opening.is_none();
        if is_short && outlook.room() > 0 && Instant::now() >= self.open_at {
            self.open_at = Instant::now() + REOPEN_AFTER;
            self.opening = Some(open_decoder(&self.subscription, &outlook));
        }
        self.outlook = outlook;
        Ok(())
    }

    /// Until there may be more to read.
    pub fn wait(&self, longest: Duration) {
        match self.busy.front() {
            _ if self.is_sending || self.opening.is_some() => process::wait(None, REFILL),
            Some(head) => process::wait(Some(Ready::Readable(head.socket())), longest),
            None => process::wait(Some(Ready::Readable(self.keeper.socket())), longest.min(10 * REFILL)),
        };
    }

    /// Ends the decoders, and returns the connection for the walsender. `flushed` is on disk here.
    pub fn finish(self, flushed: Lsn) -> Result<Connection> {
        let CatchUp { subscription, mut keeper, question, busy, idle, opening, .. } = self;
        drop((busy, idle, opening));
        keeper.expects_long_commands = true;
        let slot = &subscription.slot_name;
        let is_free = format!("SELECT NOT active FROM pg_replication_slots WHERE slot_name = {}", literal(slot));
        // A walsender reads from `restart_lsn` too, and more slowly. Only a second advance moves that all the way.
        let advance = decoder::advance(slot, flushed).repeat(2);
        let mut hand_over = || {
            question.map_or(Ok(Vec::new()), |_| keeper.rows())?;
            process::poll(Some(Instant::now() + SLOT_RELEASE), || Ok(keeper.one(&is_free, &[])?.flag().then_some(())))?;
            keeper.query(&advance, &[]).map(drop)
        };
        hand_over().or_else(|error| if error.kind == Kind::Publisher { Ok(()) } else { Err(error) })?;
        keeper.expects_long_commands = false;
        Ok(keeper)
    }
}
