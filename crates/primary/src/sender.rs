//! COPY BOTH: sends a slot's transactions, and takes acknowledgements.
use crate::wire::{self, Wire};
use crate::{Fault, Shared};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::frame::{Feedback, Frame};

const TICK: Duration = Duration::from_millis(2);

fn copy_data(frame: Frame<'_>) -> Vec<u8> {
    let mut body = Vec::new();
    frame.write(&mut body);
    wire::message(b'd', &body)
}

fn keepalive(lsn: Lsn, reply: bool) -> Vec<u8> {
    copy_data(Frame::Keepalive { lsn, sent_at: 0, reply })
}

/// Returns what ends the command. Like a real server, it starts at the slot's position if that is the later.
pub fn stream(wire: &mut Wire, store: &Shared, slot: &str, confirmed: Lsn, start: Lsn) -> io::Result<Vec<u8>> {
    let detail = format!("Streaming transactions committing after {confirmed}, reading WAL from {confirmed}.");
    wire.send(&wire::report(
        b'N',
        &[
            ('S', "LOG"),
            ('C', "00000"),
            ('M', "starting logical decoding"),
            ('D', &detail),
            ('R', "CreateDecodingContext"),
        ],
    ))?;
    wire.send(&wire::message(b'W', &[0; 3]))?;
    let ended = [wire::complete("COPY 0"), wire::complete("START_REPLICATION")].concat();
    let mut sent = start.max(confirmed);
    let mut told = Lsn::NONE;
    let mut announced = false;
    let mut heard_at = Instant::now();
    let mut pinged = false;
    let mut has_ended = false;
    loop {
        let (next, position, timeout) = {
            let mut store = store.lock();
            let next = store.transactions.iter().find(|transaction| transaction.commit >= sent && !has_ended).cloned();
            (
                next.map(|next| (next, store.faults.pop_front(), store.announcements.clone())),
                store.position,
                store.timeout,
            )
        };
        if let Some((transaction, fault, announcements)) = next {
            let data = |payload: &Vec<u8>| copy_data(Frame::Data { lsn: transaction.end, sent_at: 0, payload });
            let (first, rest) = transaction.messages.split_at(transaction.messages.len().min(1));
            let first: Vec<u8> = first.iter().flat_map(data).collect();
            let unsent = if announced { &[] } else { &announcements[..] };
            let rest: Vec<u8> = unsent.iter().chain(rest).flat_map(data).collect();
            match fault {
                None => {
                    wire.send(&[first, rest].concat())?;
                    sent = transaction.end;
                    announced = true;
                }
                Some(Fault::Cut(length)) => {
                    let whole = [first, rest].concat();
                    return wire.send(&whole[..length.min(whole.len())]).and(Err(ErrorKind::ConnectionAborted.into()));
                }
                Some(Fault::Stall) => loop {
                    wire.receive(None)?;
                },
                Some(Fault::Resend) => sent = Lsn::NONE,
                Some(Fault::Frame(body)) => {
                    wire.send(&[first, wire::message(b'd', &body), rest].concat())?;
                    sent = transaction.end;
                    announced = true;
                }
                Some(Fault::Error(code)) => return Ok([first, wire::error(code, "a scripted error")].concat()),
                Some(Fault::End) => has_ended = wire.send(&wire::message(b'c', &[])).map(|()| true)?,
            }
        } else if told != position && !has_ended {
            sent = sent.max(position);
            told = position;
            wire.send(&keepalive(sent, false))?;
        }
        match wire.receive(Some(TICK))? {
            Some((b'd', body)) => {
                let feedback = Feedback::parse(&body).map_err(io::Error::other)?;
                heard_at = Instant::now();
                pinged = false;
                store.lock().acknowledge(slot, feedback.flushed);
                if feedback.reply && !has_ended {
                    wire.send(&keepalive(sent, false))?;
                }
            }
            Some((b'c', _)) if has_ended => return Ok(ended),
            Some((b'c', _)) => return Ok([wire::message(b'c', &[]), ended].concat()),
            Some(_) => return Err(ErrorKind::ConnectionAborted.into()),
            None if heard_at.elapsed() >= timeout => return Err(ErrorKind::TimedOut.into()),
            None if heard_at.elapsed() >= timeout / 2 && !pinged && !has_ended => {
                pinged = wire.send(&keepalive(sent, true)).map(|()| true)?
            }
            None => {}
        }
    }
}
