//! A scripted primary: the server side of the logical replication protocol, with no PostgreSQL behind it.
//!
//! It serves the transactions of a [`Store`] to any client that speaks the protocol, and can be told to misbehave.
#![forbid(unsafe_code)]

mod commands;
mod sender;
mod store;
mod wire;

pub use store::{Fault, Slot, Store};

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone)]
struct Shared(Arc<Mutex<Store>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Listens on loopback until it is dropped.
pub struct Primary {
    pub address: SocketAddr,
    store: Shared,
    closing: Arc<AtomicBool>,
}

impl Primary {
    /// Port 0 takes any free one.
    pub fn start(port: u16, store: Store) -> io::Result<Primary> {
        let listener = TcpListener::bind(("127.0.0.1", port))?;
        let primary = Primary {
            address: listener.local_addr()?,
            store: Shared(Arc::new(Mutex::new(store))),
            closing: Arc::default(),
        };
        let store = primary.store.clone();
        let closing = Arc::clone(&primary.closing);
        std::thread::spawn(move || {
            for socket in listener.incoming().take_while(|_| !closing.load(Ordering::Relaxed)).flatten() {
                let store = store.clone();
                std::thread::spawn(move || commands::serve(socket, &store));
            }
        });
        Ok(primary)
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock()
    }

    pub fn conninfo(&self) -> String {
        format!("host=127.0.0.1 port={} dbname=scripted user=scripted", self.address.port())
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        // Wakes the listener.
        let _ = TcpStream::connect(self.address);
    }
}
