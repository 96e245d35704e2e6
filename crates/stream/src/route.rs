//! The nodes that a change has passed through.
//!
//! pgoutput tells a subscriber one thing about a transaction's past: the name of the replication origin under which
//! the publisher applied it. So our origins are named for the whole route, first writer first, and a node that finds
//! itself on a route knows that the change has come back.
use std::fmt;

/// Keeps an origin's name within the server's 512 bytes.
pub const MAX_HOPS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hop {
    /// The database that sent the change on.
    pub node: u64,
    /// The slot that it left by. Clones of a cluster share `node`, but not their slots.
    pub slot: u32,
}

impl Hop {
    pub fn new(system_identifier: &str, database: &str, slot: &str) -> Hop {
        Hop { node: fnv(&format!("{system_identifier}/{database}")) >> 16, slot: (fnv(slot) >> 32) as u32 }
    }
}

/// FNV-1a. Origin names are stored, so this may never change.
fn fnv(text: &str) -> u64 {
    let hash = text.bytes().chain([0; 4]);
    hash.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Route(pub Vec<Hop>);

impl Route {
    /// The route in the name of one of our origins; empty for anyone else's.
    pub fn of_origin(name: &str) -> Route {
        name.strip_prefix("pg_receiver_").map(Route::parse).unwrap_or_default()
    }

    /// Reads what `Display` wrote, after whatever comes before the first slash.
    pub fn parse(text: &str) -> Route {
        let hop = |text: &str| {
            let (node, slot) = text.split_once('.')?;
            Some(Hop { node: u64::from_str_radix(node, 16).ok()?, slot: u32::from_str_radix(slot, 16).ok()? })
        };
        Route(text.split('/').skip(1).map(hop).collect::<Option<_>>().unwrap_or_default())
    }

    pub fn first_writer(&self) -> Option<u64> {
        self.0.first().map(|hop| hop.node)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|hop| write!(f, "/{:012x}.{:08x}", hop.node, hop.slot))
    }
}
