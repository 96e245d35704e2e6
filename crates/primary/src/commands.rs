//! The replication commands.
use crate::wire::{self, Wire};
use crate::{Shared, sender};
use std::io;
use std::net::TcpStream;
use std::time::Duration;
use stream::Lsn;

pub fn serve(socket: TcpStream, store: &Shared) -> io::Result<()> {
    let major = store.lock().major;
    let mut wire = Wire::accept(socket, major)?;
    let mut temporary = Vec::new();
    let mut answer_all = || loop {
        wire.send(&wire::message(b'Z', b"I"))?;
        let body = loop {
            match wire.receive(None)? {
                Some((b'Q', body)) => break body,
                // What a client sent before it learned that the stream had failed.
                Some((b'd' | b'c', _)) => {}
                _ => return Ok(()),
            }
        };
        let command = String::from_utf8_lossy(&body).trim_end_matches(['\0', ';', ' ', '\n']).to_owned();
        store.lock().commands.push(command.clone());
        let reply = answer(&command, &mut wire, store, &mut temporary)?;
        wire.send(&reply)?;
    };
    let outcome = answer_all();
    store.lock().slots.retain(|name, _| !temporary.contains(name));
    outcome
}

fn answer(command: &str, wire: &mut Wire, shared: &Shared, temporary: &mut Vec<String>) -> io::Result<Vec<u8>> {
    let words: Vec<&str> = command.split_whitespace().map(|word| word.trim_matches('"')).collect();
    let missing = |slot: &str| wire::error("42704", &format!("replication slot \"{slot}\" does not exist"));
    let busy = |slot: &str| wire::error("55006", &format!("replication slot \"{slot}\" is active for another client"));
    let mut store = shared.lock();
    let position = store.position.to_string();
    Ok(match words[..] {
        ["IDENTIFY_SYSTEM"] => {
            let system = store.system_identifier.to_string();
            let timeline = store.timeline.to_string();
            wire::row(
                words[0],
                &[
                    ("systemid", Some(&system)),
                    ("timeline", Some(&timeline)),
                    ("xlogpos", Some(&position)),
                    ("dbname", Some("scripted")),
                ],
            )
        }
        ["SHOW", setting] => {
            match [("wal_level", "logical"), ("wal_segment_size", "16MB"), ("data_directory_mode", "0700")]
                .iter()
                .find(|known| known.0 == setting)
            {
                Some((name, value)) => wire::row("SHOW", &[(name, Some(value))]),
                None => wire::error("42704", &format!("unrecognized configuration parameter \"{setting}\"")),
            }
        }
        ["TIMELINE_HISTORY", timeline] if store.timeline > 1 && timeline.parse() == Ok(store.timeline) => wire::row(
            words[0],
            &[("filename", Some(&format!("{:08X}.history", store.timeline))), ("content", Some(&store.history))],
        ),
        ["TIMELINE_HISTORY", _] => wire::error("58P01", "there is no history file for that timeline"),
        ["CREATE_REPLICATION_SLOT", slot, "TEMPORARY", "LOGICAL", plugin, ref options @ ..]
        | ["CREATE_REPLICATION_SLOT", slot, "LOGICAL", plugin, ref options @ ..] => {
            let options = options.join(" ").to_lowercase();
            if options.contains("use") {
                return Ok(wire::error("XX000", "a snapshot can be used only inside a transaction"));
            }
            if !store.create_slot(slot) {
                return Ok(wire::error("42710", &format!("replication slot \"{slot}\" already exists")));
            }
            temporary.extend((words[2] == "TEMPORARY").then(|| slot.to_owned()));
            let snapshot = (!options.contains("noexport") && !options.contains("nothing"))
                .then(|| format!("00000001-{:08X}-1", store.commands.len()));
            wire::row(
                words[0],
                &[
                    ("slot_name", Some(slot)),
                    ("consistent_point", Some(&position)),
                    ("snapshot_name", snapshot.as_deref()),
                    ("output_plugin", Some(plugin)),
                ],
            )
        }
        ["DROP_REPLICATION_SLOT", slot] | ["DROP_REPLICATION_SLOT", slot, "WAIT"] => loop {
            match store.slots.get(slot).map(|slot| slot.active) {
                None => break missing(slot),
                Some(true) if words.len() == 2 => break busy(slot),
                Some(true) => {
                    drop(store);
                    wire.receive(Some(Duration::from_millis(5)))?;
                    store = shared.lock();
                }
                Some(false) => {
                    store.slots.remove(slot);
                    break wire::complete(words[0]);
                }
            }
        },
        ["START_REPLICATION", "SLOT", slot, "LOGICAL", start, ..] => {
            match (store.slots.get_mut(slot), start.parse::<Lsn>()) {
                (None, _) => missing(slot),
                (Some(held), _) if held.active => busy(slot),
                (_, Err(_)) => wire::error("42601", "syntax error"),
                (Some(held), Ok(start)) => {
                    held.active = true;
                    let confirmed = held.confirmed;
                    drop(store);
                    let ending = sender::stream(wire, shared, slot, confirmed, start);
                    shared.lock().slots.entry(slot.into()).and_modify(|held| held.active = false);
                    ending?
                }
            }
        }
        // The one statement that PostgreSQL's own clients send on every connection.
        ["SELECT", "pg_catalog.set_config('search_path',", "'',", "false)"] => {
            wire::row("SELECT 1", &[("set_config", Some(""))])
        }
        _ => wire::error("0A000", "a scripted primary takes replication commands only"),
    })
}
