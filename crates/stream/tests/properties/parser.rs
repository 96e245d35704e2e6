use proptest::{collection::vec, prelude::*, sample::Index};
use stream::frame::{self, Feedback, Frame};
use stream::message::{Begin, Column, Commit, Envelope, Message, Relation, TwoPhase};
use stream::tuple::{Change, Tuple, Value};
use stream::{Lsn, Malformed, copy};

fn name() -> impl Strategy<Value = Vec<u8>> {
    vec(1..=255u8, 0..8)
}

fn cells() -> impl Strategy<Value = Vec<(u8, Vec<u8>)>> {
    vec((0..4u8, vec(any::<u8>(), 0..12)), 0..6)
}

fn tuple<'a>(cells: &[(u8, Vec<u8>)], buffer: &'a mut Vec<u8>) -> Tuple<'a> {
    let values = cells.iter().map(|(kind, bytes)| {
        [Value::Null, Value::Unchanged, Value::Text(bytes), Value::Binary(bytes)][usize::from(*kind)]
    });
    Tuple::build(buffer, values)
}

fn encoded_message() -> impl Strategy<Value = Vec<u8>> {
    (0..20, any::<u32>(), any::<i64>(), name(), name(), cells(), cells()).prop_map(|(kind, n, time, a, b, old, new)| {
        let mut first = Vec::new();
        let mut second = Vec::new();
        let column = |(kind, _): &(u8, _)| Column { name: a.clone(), is_key: *kind == 0, type_oid: n, typmod: -1 };
        let columns = old.iter().map(column).collect();
        let old = tuple(&old, &mut first);
        let new = tuple(&new, &mut second);
        let commit = Commit { commit_lsn: Lsn(n.into()), end_lsn: Lsn(u64::from(n) + 48), commit_time: time };
        let message = match kind {
            0 => Message::Begin(Begin { commit_lsn: Lsn(n.into()), commit_time: time, xid: n }),
            1 => Message::Commit(commit),
            2 => Message::Origin { name: &a },
            3 => Message::Relation(Box::new(Relation { id: n, schema: a.clone(), name: b, identity: b'd', columns })),
            4 => Message::Type { oid: n, schema: &a, name: &b },
            5 => Message::Change { relation: n, change: Change::Insert { new } },
            6 => Message::Change { relation: n, change: Change::Update { old: None, new } },
            7 => Message::Change { relation: n, change: Change::Update { old: Some(old), new } },
            8 => Message::Change { relation: n, change: Change::Delete { old } },
            9 => Message::Truncate { relations: vec![n; a.len()], restart_identity: n % 2 == 0 },
            10 => Message::Logical { transactional: n % 2 == 0, prefix: &a, content: &b },
            11 => Message::StreamStart { xid: n, first: n % 2 == 0 },
            12 => Message::StreamStop,
            13 => Message::StreamCommit { xid: n, commit },
            14 => Message::StreamAbort { xid: n, subxid: !n },
            15 => Message::BeginPrepare(TwoPhase { xid: n, at: commit, gid: &a }),
            16 => Message::Prepare(TwoPhase { xid: n, at: commit, gid: &a }),
            17 => Message::StreamPrepare(TwoPhase { xid: n, at: commit, gid: &a }),
            18 => Message::CommitPrepared(TwoPhase { xid: n, at: commit, gid: &a }),
            _ => {
                let at = Commit { commit_lsn: Lsn(commit.end_lsn.0 - 1), ..commit };
                Message::RollbackPrepared(TwoPhase { xid: n, at, gid: &a })
            }
        };
        let bytes = message.to_bytes();
        assert_eq!(Message::parse(&bytes), Ok(message));
        bytes
    })
}

fn feed_every_parser(bytes: &[u8]) {
    if let Ok(message) = Message::parse(bytes) {
        assert_eq!(Message::parse(&message.to_bytes()).as_ref(), Ok(&message));
        if let Message::Change { change, .. } = message {
            assert_eq!(change.identity().values().count(), change.identity().columns());
        }
    }
    assert!(frame::unpack(bytes).count() <= bytes.len());
    let _ = (Frame::parse(bytes), Feedback::parse(bytes), Envelope::parse(bytes, true), Envelope::parse(bytes, false));
    let _ = (copy::binary_row(bytes, &mut Vec::new()), copy::text_row(bytes, 2, &mut Vec::new()));
}

proptest! {
    #![proptest_config(crate::seeded(5000))]

    #[test]
    fn a_line_of_copy_text_is_read_as_it_was_written(values in vec(proptest::option::of("[\\\\\t\n\rN.é]{0,4}"), 1..5)) {
        let values = || values.iter().map(|value| value.as_deref().map(str::as_bytes));
        let mut buffer = Vec::new();
        let row = copy::text_row(&copy::text_line(values()), values().len(), &mut buffer).unwrap();
        prop_assert!(row.values().eq(values().map(|value| value.map_or(Value::Null, Value::Text))));
    }

    #[test]
    fn a_message_cut_short_or_padded_is_an_error(mut bytes in encoded_message()) {
        for length in 0..bytes.len() {
            prop_assert_eq!(Message::parse(&bytes[..length]), Err(Malformed::Truncated));
        }
        bytes.push(0);
        prop_assert_eq!(Message::parse(&bytes), Err(Malformed::Trailing(1)));
    }

    #[test]
    fn fuzz_with_mutated_messages(mut bytes in encoded_message(), edits in vec((any::<Index>(), any::<u8>(), 0..3), 1..5)) {
        for (place, byte, edit) in edits {
            let place = place.index(bytes.len());
            match edit {
                0 => bytes[place] = byte,
                1 => bytes.insert(place, byte),
                _ => bytes[place..].rotate_left(1),
            }
            feed_every_parser(&bytes);
        }
    }

    #[test]
    fn fuzz_with_noise(tag in prop::sample::select(b"BCIUDORYTMSEcAwkr\0".as_slice()), rest in vec(any::<u8>(), 0..60)) {
        feed_every_parser(&[&[tag], &rest[..]].concat());
    }

    #[test]
    fn packed_messages_come_back_in_order(messages in vec(encoded_message(), 0..5)) {
        let mut run = Vec::new();
        messages.iter().for_each(|message| frame::pack(&mut run, message));
        prop_assert_eq!(frame::unpack(&run).collect::<Result<Vec<_>, _>>().unwrap(), messages);
    }
}

#[test]
fn counts_past_the_limits_are_refused_without_allocating() {
    assert_eq!(Message::parse(b"I\0\0\0\x01N\x06\x41"), Err(Malformed::TooManyColumns(1601)));
    assert_eq!(Message::parse(b"T\xff\xff\xff\xff\0"), Err(Malformed::Truncated));
    assert_eq!(Message::parse(b"I\0\0\0\x01N\0\x01t\xff\xff\xff\xff"), Err(Malformed::Truncated));
    assert_eq!(Frame::parse(&vec![0; (1 << 30) + 1]), Err(Malformed::TooLarge((1 << 30) + 1)));
}

#[test]
fn copy_rows_become_tuples() {
    let mut buffer = Vec::new();
    let row = copy::text_row(b"a\\tb\\\\\t\\N\t\\\\N\t\n", 4, &mut buffer).unwrap();
    let expected = [Value::Text(b"a\tb\\"), Value::Null, Value::Text(b"\\N"), Value::Text(b"")];
    assert_eq!(row.values().collect::<Vec<_>>(), expected);
    assert_eq!(copy::text_row(b"\n", 0, &mut buffer).unwrap().columns(), 0);
    let first = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x02\xff\xff\xff\xff\0\0\0\x01x";
    let row = copy::binary_row(first, &mut buffer).unwrap().unwrap();
    assert_eq!(row.values().collect::<Vec<_>>(), [Value::Null, Value::Binary(b"x")]);
    assert_eq!(copy::binary_row(b"\xff\xff", &mut buffer), Ok(None));
}
