//! `primary PORT [SLOT...]` serves each line of standard input as a raw-format transaction, until it is interrupted.
use primary::{Primary, Store};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let port =
        arguments.next().and_then(|port| port.parse().ok()).ok_or("usage: primary PORT [SLOT...] < statements")?;
    let mut store = Store::default();
    for slot in arguments {
        store.create_slot(&slot);
    }
    let primary = Primary::start(port, store)?;
    println!("{}", primary.conninfo());
    for line in std::io::stdin().lines() {
        let messages = ["BEGIN;", &line?, "COMMIT;"].map(|message| message.as_bytes().to_vec());
        primary.store().commit_as_is(messages.into());
    }
    loop {
        std::thread::park();
    }
}
