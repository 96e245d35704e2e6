//! A client that only reads, with a default socket.
use std::io::{Read, Write};
use std::time::{Duration, Instant};

/// Seconds until the table `marker` is announced, napping so that the sender is seldom woken.
pub fn seconds(publisher: &rig::Cluster, nap: Duration) -> f64 {
    let counted = |body: &[u8]| [&(body.len() as u32 + 4).to_be_bytes(), body].concat();
    let mut socket = std::net::TcpStream::connect((publisher.host, publisher.port)).expect("a connection");
    let start = b"START_REPLICATION SLOT sink LOGICAL 0/0 (proto_version '1', publication_names 'p', binary 'true')\0";
    // It never answers, however long the backlog takes.
    let startup = b"\0\x03\0\0user\0postgres\0replication\0database\0wal_sender_timeout\x000\0\0";
    let began = Instant::now();
    socket.write_all(&[counted(startup), vec![b'Q'], counted(start)].concat()).expect("a write");
    let mut buffer = vec![0; 8 << 20];
    let mut tail = Vec::new();
    // The marker's transaction is the last, so only the end of each read need be searched.
    while !tail.windows(8).any(|window| window == b"\0marker\0") {
        std::thread::sleep(nap);
        let read = socket.read(&mut buffer).expect("a read");
        assert!(read > 0, "the publisher hung up");
        tail = [&tail[tail.len().saturating_sub(8)..], &buffer[read.saturating_sub(1024)..read]].concat();
    }
    began.elapsed().as_secs_f64()
}
