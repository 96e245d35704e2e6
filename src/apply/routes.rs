//! Chooses the origin under which a source transaction is applied, and knows one that has come back to its writer.
use crate::catalog::origins;
use crate::error::{Error, Result};
use crate::pg::hooks;
use stream::route::{Hop, MAX_HOPS, Route};

pub struct Routes {
    publisher: Hop,
    here: u64,
    own_hops: Vec<Hop>,
    /// Whether anything reads our origins, as of a count of catalog changes.
    are_read: Option<(u64, bool)>,
}

impl Routes {
    /// Needs a transaction.
    pub fn new(publisher: Hop) -> Result<Routes> {
        Ok(Routes { publisher, here: origins::here("").node, own_hops: origins::own_hops()?, are_read: None })
    }

    pub fn direct(&self) -> Route {
        Route(vec![self.publisher])
    }

    /// `None` if that cannot be said without [`Routes::learn`]: the route names this node, but by an unknown slot.
    pub fn has_been_here(&self, upstream: &Route) -> Option<bool> {
        let is_back = upstream.0.iter().any(|hop| self.own_hops.contains(hop));
        (is_back || upstream.0.iter().all(|hop| hop.node != self.here)).then_some(is_back)
    }

    /// Needs a transaction. A "no" is not remembered: the hop may be a clone's, or its slot may be about to be made.
    pub fn learn(&mut self, upstream: &Route) -> Result<bool> {
        self.own_hops = origins::own_hops()?;
        Ok(self.has_been_here(upstream) == Some(true))
    }

    /// Needs a transaction.
    pub fn onward(&mut self, upstream: &Route) -> Result<Route> {
        if upstream.0.len() >= MAX_HOPS {
            return Err(Error::setup(
                format!("a change has passed through more than {MAX_HOPS} nodes"),
                "Shorten the chain or ring of subscriptions.",
            ));
        }
        let version = hooks::catalog_changes();
        let are_read = match self.are_read {
            Some((seen, answer)) if answer || seen == version => answer,
            _ => origins::are_read()?,
        };
        self.are_read = Some((version, are_read));
        Ok(Route(upstream.0.iter().filter(|_| are_read).chain([&self.publisher]).copied().collect()))
    }
}
