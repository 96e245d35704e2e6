//! The first few rows that differ, for the record.
use super::{Comparison, Difference, Place, Tally, rewrite};
use crate::error::Result;
use crate::publisher::Reader;
use serde_json::Value;
use std::collections::{HashMap, HashSet};

const SHOWN: usize = 20;
const REMEMBERED: usize = 10_000;

pub struct Sample {
    pub tally: Tally,
    /// Each as it is here and on the publisher.
    pub rows: Vec<(Option<Value>, Option<Value>)>,
    /// The digests of rows that differ, here and on the publisher.
    digests: HashSet<[Option<String>; 2]>,
    keys: HashSet<String>,
}

/// What two samples of one table have in common.
pub enum Overlap {
    None,
    /// A row differs in both, but has changed in between.
    Keys,
    /// A row differs in just the same way in both.
    Rows,
}

impl Sample {
    pub fn beside(&self, earlier: &Sample) -> Overlap {
        if !self.digests.is_disjoint(&earlier.digests) {
            Overlap::Rows
        } else if !self.keys.is_disjoint(&earlier.keys) {
            Overlap::Keys
        } else {
            Overlap::None
        }
    }
}

fn object<'a>(names: impl Iterator<Item = &'a String>, values: Vec<Option<String>>) -> Value {
    Value::Object(names.cloned().zip(values.into_iter().map(Value::from)).collect())
}

impl Comparison<'_> {
    pub fn sample(mut self, reader: &mut Reader) -> Result<Sample> {
        let published: Vec<String> = self.table.columns.iter().map(|column| column.name.clone()).collect();
        self.carried = rewrite::local_columns(self.state, &[])?;
        let mut first = Vec::new();
        let mut digests = HashSet::new();
        let mut keys = HashSet::new();
        let tally = self.run(reader, &mut |difference: Difference| {
            if digests.len() < REMEMBERED {
                keys.extend(difference.here.iter().chain(&difference.there).map(|side| side.key.clone()));
                digests.insert(
                    [&difference.here, &difference.there].map(|side| side.as_ref().map(|side| side.row.clone())),
                );
            }
            if first.len() < SHOWN {
                first.push(difference);
            }
            Ok(())
        })?;
        let places: Vec<&Place> =
            first.iter().filter_map(|difference| Some(&difference.there.as_ref()?.place)).collect();
        // A value that a mapping hides is not to be kept here.
        let mut there = if self.state.mapping.may_hide() {
            HashMap::new()
        } else {
            rewrite::fetch(reader, self.table, &places)?.into_iter().collect()
        };
        let row = |Difference { here, there: remote }: Difference| {
            let remote = remote.and_then(|remote| there.remove(&remote.place));
            (
                here.map(|here| object(self.carried.iter(), here.carried)),
                remote.map(|values| object(published.iter(), values)),
            )
        };
        Ok(Sample { tally, rows: first.into_iter().map(row).collect(), digests, keys })
    }
}
