//! The chains of a [`Queue`](crate::queue::Queue), and the order in which they are run.
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// Comes after all that were planned before it.
    AsPlanned,
    /// It takes or frees a value by which rows collide, so it waits for the others of its kind that are earlier.
    InTurn,
    /// An update, of which only the stored row can tell whether it is of that kind.
    EarlyIfHarmless,
    /// The same, to the row of the chain before.
    EarlyIfPreviousWas,
}

/// What a writer is asked to do with a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Own,
    /// Write it only if it finds its row, and keeps the values by which that could collide.
    Early,
}

#[derive(Default)]
pub struct Plan {
    positions: Vec<usize>,
    chains: Vec<(Range<usize>, Order)>,
    put_off: Vec<usize>,
}

impl Plan {
    #[inline]
    pub(crate) fn push(&mut self, positions: impl IntoIterator<Item = usize>, order: Order) {
        let start = self.positions.len();
        self.positions.extend(positions);
        self.chains.push((start..self.positions.len(), order));
    }

    pub(crate) fn restore_source_order(&mut self, from: usize) {
        self.chains[from..].sort_unstable_by_key(|(chain, _)| self.positions[chain.start])
    }

    pub fn len(&self) -> usize {
        self.chains.len()
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty()
    }

    /// Its positions in the queue.
    #[inline]
    pub fn chain(&self, number: usize) -> &[usize] {
        &self.positions[self.chains[number].0.clone()]
    }

    /// Runs these chains, which follow those of the last call. `write` says whether it has written an early one.
    #[inline]
    pub fn run<E>(
        &mut self,
        chains: Range<usize>,
        mut write: impl FnMut(&[usize], Turn) -> Result<bool, E>,
    ) -> Result<(), E> {
        for number in chains {
            let is_written = match self.chains[number].1 {
                Order::AsPlanned => write(self.chain(number), Turn::Own).map(|_| true)?,
                Order::InTurn => false,
                Order::EarlyIfPreviousWas if self.put_off.last() == Some(&(number - 1)) => false,
                Order::EarlyIfHarmless | Order::EarlyIfPreviousWas => write(self.chain(number), Turn::Early)?,
            };
            if !is_written {
                self.put_off.push(number);
            }
            if !self.put_off.is_empty() && self.chains.get(number + 1).is_none_or(|next| next.1 == Order::AsPlanned) {
                let mut put_off = std::mem::take(&mut self.put_off);
                put_off.sort_unstable_by_key(|&number| self.chain(number)[0]);
                put_off.into_iter().try_for_each(|number| write(self.chain(number), Turn::Own).map(drop))?;
            }
        }
        Ok(())
    }
}
