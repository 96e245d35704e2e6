//! Questions to the publisher's catalog from the middle of a local transaction, which the receive loop does not wait for.
//!
//! While a [`Desk`] serves, a question whose answer is not in yet fails with [`Kind::Unanswered`]. The transaction is
//! rolled back, the answer is fetched between batches, and the next attempt finds it. Anywhere else a question waits.
use super::{Publisher, position};
use crate::background::{self, Background, to_end};
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{process, spi};
use crate::row::{Param, Params, Row};
use crate::{settings, sqlstate};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

const LONGEST_WAIT: Duration = Duration::from_secs(1);
const AFTER_LOCK: Duration = Duration::from_millis(250);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Question {
    sql: String,
    params: Vec<Option<String>>,
    is_dated: bool,
}

#[derive(Clone)]
pub struct Answer {
    pub row: Row,
    /// For [`ask_dated`]: a position past all that the query has seen.
    pub lsn: Lsn,
}

struct Pending {
    question: Question,
    about: Lsn,
    asked_at: Instant,
    work: Background<Result<Answer>>,
}

#[derive(Default)]
pub struct Desk {
    /// The position that questions are about. An answer is of a later time, and so serves for earlier positions too.
    about: Cell<Option<Lsn>>,
    answers: RefCell<HashMap<Question, (Lsn, Result<Answer>)>>,
    pending: RefCell<Option<Pending>>,
}

thread_local! {
    static SERVING: RefCell<Option<Rc<Desk>>> = RefCell::default();
}

pub fn ask(subscription: &Subscription, sql: &str, params: Params<'_>) -> Result<Row> {
    answer(subscription, Question::new(sql, params, false)).map(|answer| answer.row)
}

pub fn ask_dated(subscription: &Subscription, sql: &str, params: Params<'_>) -> Result<Answer> {
    answer(subscription, Question::new(sql, params, true))
}

fn answer(subscription: &Subscription, question: Question) -> Result<Answer> {
    let publisher = Publisher::of(subscription)?;
    match SERVING.with_borrow(Option::clone).and_then(|desk| Some((desk.about.get()?, desk))) {
        Some((about, desk)) => desk.answer(publisher, question, about),
        None => to_end(question.put(&mut publisher.sql()?)),
    }
}

impl Question {
    fn new(sql: &str, params: Params<'_>, is_dated: bool) -> Question {
        Question { sql: sql.into(), params: params.iter().map(|param| param.to_text()).collect(), is_dated }
    }

    async fn put(&self, connection: &mut Connection) -> Result<Answer> {
        let params: Vec<&dyn Param> = self.params.iter().map(|param| param as &dyn Param).collect();
        let deadline = Instant::now() + settings::timeout();
        let row = loop {
            match connection.ask(&self.sql, &params).await {
                Err(error) if error.code == sqlstate::LOCK_NOT_AVAILABLE && Instant::now() < deadline => {}
                answer => break answer?,
            }
            let next = Instant::now() + AFTER_LOCK;
            while Instant::now() < next {
                process::nap(Duration::from_millis(1));
                background::pause().await;
            }
        };
        let lsn = if self.is_dated { position::after_visible_commits(connection).await? } else { Lsn::NONE };
        Ok(Answer { row, lsn })
    }
}

impl Desk {
    /// `work` returns its errors, and raises none.
    pub fn serve<T>(self: &Rc<Desk>, work: impl FnOnce() -> T) -> T {
        let outer = SERVING.replace(Some(Rc::clone(self)));
        let value = work();
        SERVING.set(outer);
        value
    }

    /// `None` for a transaction that has yet to commit, whose questions wait.
    #[inline]
    pub fn turn_to(&self, about: Option<Lsn>) {
        self.about.set(about)
    }

    /// Takes the pending question a step further. Returns what it is about, unless it has been answered.
    pub fn awaited(&self) -> Option<Lsn> {
        let mut pending = self.pending.borrow_mut();
        if let Some(answer) = pending.as_mut()?.work.step() {
            let Pending { question, about, .. } = pending.take()?;
            self.answers.borrow_mut().insert(question, (about, answer));
        }
        pending.as_ref().map(|pending| pending.about)
    }

    /// How soon [`Desk::awaited`] should be called again.
    pub fn next_step_in(&self) -> Option<Duration> {
        let pause = |pending: &Pending| background::pause_after(pending.asked_at.elapsed());
        self.pending.borrow().as_ref().map(pause)
    }

    /// Nothing will be asked again about what is before `position`.
    pub fn forget_before(&self, position: Lsn) {
        self.answers.borrow_mut().retain(|_, (about, _)| *about >= position)
    }

    fn known(&self, question: &Question, about: Lsn) -> Option<Result<Answer>> {
        let answers = self.answers.borrow();
        answers.get(question).filter(|(until, _)| about <= *until).map(|(_, answer)| answer.clone())
    }

    fn answer(&self, publisher: Publisher, question: Question, about: Lsn) -> Result<Answer> {
        if let Some(answer) = self.known(&question, about) {
            return answer;
        }
        let asked = question.clone();
        let work = Background::new(async move { asked.put(&mut publisher.in_background().await?).await });
        self.pending.replace(Some(Pending { question: question.clone(), about, asked_at: Instant::now(), work }));
        // A transaction that asks about many tables would otherwise be begun again for each. So it waits for as long
        // as a roll-back would cost.
        let spent: f64 = spi::one("SELECT extract(epoch FROM clock_timestamp() - now())", &[])?.value()?;
        let patience = Duration::try_from_secs_f64(spent).unwrap_or_default().min(LONGEST_WAIT);
        process::poll(Some(Instant::now() + patience), || Ok(self.awaited().is_none().then_some(())))?;
        self.known(&question, about)
            .unwrap_or_else(|| Err(Error::new(Kind::Unanswered, "the publisher has yet to answer")))
    }
}
