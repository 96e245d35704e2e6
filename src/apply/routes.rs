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

    /// As [`Routes::learn_onward`], if that can be said without reading the catalog.
    pub fn known_onward(&self, upstream: &Route) -> Option<Option<Route>> {
        if self.has_been_here(upstream) {
            return Some(None);
        }
        // A route that names this node by an unknown slot may be a clone's, or its slot may be about to be made.
        let is_foreign = upstream.0.len() < MAX_HOPS && upstream.0.iter().all(|hop| hop.node != self.here);
        let (seen, are_read) = self.are_read?;
        (is_foreign && (are_read || seen == hooks::catalog_changes())).then(|| Some(self.extend(upstream, are_read)))
    }

    fn has_been_here(&self, upstream: &Route) -> bool {
        upstream.0.iter().any(|hop| self.own_hops.contains(hop))
    }

    fn extend(&self, upstream: &Route, are_read: bool) -> Route {
        let earlier = if are_read { &upstream.0[..] } else { &[] };
        Route(earlier.iter().chain([&self.publisher]).copied().collect())
    }

    /// The route under which to apply what came by `upstream`; `None` if it has come back. Needs a transaction.
    pub fn learn_onward(&mut self, upstream: &Route) -> Result<Option<Route>> {
        self.own_hops = origins::own_hops()?;
        if self.has_been_here(upstream) {
            return Ok(None);
        }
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
        Ok(Some(self.extend(upstream, are_read)))
    }
}
