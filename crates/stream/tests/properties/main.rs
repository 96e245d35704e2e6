mod acks;
mod audit;
mod batching;
mod life;
mod pace;
mod parser;
mod passwords;
mod ranges;
mod rate;
mod routes;
mod schedule;
mod sequencing;
mod sharing;
mod throttle;
mod turns;
mod window;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, unless PROPTEST_RNG_SEED or PROPTEST_CASES asks for others.
fn seeded(cases: u32) -> Config {
    let given = Config::default();
    Config {
        cases: if std::env::var_os("PROPTEST_CASES").is_some() { given.cases } else { cases },
        rng_seed: if given.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { given.rng_seed },
        failure_persistence: None,
        ..given
    }
}
