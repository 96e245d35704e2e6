//! A TCP link to a scratch server that can be cut, or go silent.
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

struct Pair {
    ends: [TcpStream; 2],
    is_silent: AtomicBool,
}

pub struct Relay {
    pub port: u16,
    pairs: Arc<Mutex<Vec<Weak<Pair>>>>,
}

impl Relay {
    /// Listens on loopback, and passes each connection on to that port there.
    pub fn to(target: u16) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let relay = Relay { port: listener.local_addr().expect("an address").port(), pairs: Arc::default() };
        let pairs = Arc::downgrade(&relay.pairs);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(pairs) = pairs.upgrade() else { return };
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                let pair = Arc::new(Pair { ends: [client, server], is_silent: AtomicBool::new(false) });
                pairs.lock().expect("no thread has panicked").push(Arc::downgrade(&pair));
                for from in 0..2 {
                    let pair = Arc::clone(&pair);
                    std::thread::spawn(move || pair.pass_on(from));
                }
            }
        });
        relay
    }

    fn open(&self) -> Vec<Arc<Pair>> {
        let mut pairs = self.pairs.lock().expect("no thread has panicked");
        pairs.retain(|pair| pair.strong_count() > 0);
        pairs.iter().filter_map(Weak::upgrade).collect()
    }

    /// Closes the connections that are open.
    pub fn cut(&self) {
        self.open().iter().for_each(|pair| pair.close());
    }

    /// Has them drop all that is sent, until either end gives up.
    pub fn silence(&self) {
        self.open().iter().for_each(|pair| pair.is_silent.store(true, Ordering::Relaxed));
    }
}

impl Pair {
    fn pass_on(&self, from: usize) {
        let mut source = &self.ends[from];
        let mut sink = &self.ends[1 - from];
        let mut buffer = vec![0; 64 << 10];
        let _ = sink.set_nodelay(true);
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            if !self.is_silent.load(Ordering::Relaxed) && sink.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        self.close();
    }

    fn close(&self) {
        self.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.pairs = Arc::default();
        // The listener then finds that nobody holds its list.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
