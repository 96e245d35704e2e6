//! Every feature under every fault, drawn from a seed.
//!
//! A round draws a subscription's options, its tables and their mappings. While writers run, it then draws faults, schema
//! changes, `resync`, `repair`, parking and silent damage. A reader watches a ledger throughout, and now and then the writers pause and
//! both sides' checksums are compared. The seed fixes what is drawn, but not the timing.
mod damage;
mod faults;
mod ledger;
mod moves;
mod operations;
mod round;
mod tables;
mod writers;

use round::Round;
use std::collections::BTreeMap;
use std::sync::Mutex;

const FAULTS_A_ROUND: usize = 40;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().filter(|text| !text.is_empty()).map(|text| text.parse().expect(variable))
}

#[test]
fn silent_damage_is_found_under_writes() {
    let mut round = Round::begin(3, 0);
    for damage in [damage::Damage::SpoiledFile, damage::Damage::LocalWrite, damage::Damage::UnloggedSpell] {
        round.damage(damage);
    }
    round.compare();
}

#[test]
fn a_move_there_and_back_and_there_again() {
    moves::run(1, 2)
}

#[test]
fn a_short_run() {
    for seed in [1, 2] {
        Round::run(seed, 10);
    }
}

/// Its rounds have the seeds from `SEED` on, so one that has failed can be run alone.
#[test]
#[ignore = "make soak runs it"]
fn the_long_run() {
    let first = number("SEED").unwrap_or_else(|| fastrand::u64(..1_000_000));
    let rounds = (number("FAULTS").unwrap_or(2000) as usize).div_ceil(FAULTS_A_ROUND);
    let seeds = Mutex::new(first..first + rounds as u64);
    let all = Mutex::new(BTreeMap::<String, usize>::new());
    let next_seed = || seeds.lock().unwrap().next();
    let failed = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    let events = std::panic::catch_unwind(|| {
                        moves::run(seed, 2);
                        match seed % 3 {
                            0 => crate::privacy::run(seed),
                            1 => crate::shards::run(seed),
                            _ => crate::convergence::run(seed, seed.is_multiple_of(2)),
                        }
                        Round::run(seed, FAULTS_A_ROUND)
                    });
                    for event in events.inspect_err(|_| failed.lock().unwrap().push(seed)).unwrap_or_default() {
                        *all.lock().unwrap().entry(event).or_default() += 1;
                    }
                }
            });
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "the seeds of the rounds that have failed");
    println!("{} faults from seed {first}: {:#?}", rounds * FAULTS_A_ROUND, all.into_inner().unwrap());
}
