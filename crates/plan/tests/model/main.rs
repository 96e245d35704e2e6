//! Draws migrations, tenants and mappings, and follows them by the plan, with no server.
mod columns;
mod objects;
mod parts;
mod publisher;
mod subscriber;

/// Runs `case` for each seed. `SEED` picks one, and `CASES` says how many.
fn for_each_seed(case: impl Fn(&mut fastrand::Rng) + std::panic::RefUnwindSafe) {
    let number = |name: &str| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let first = number("SEED");
    for seed in first.map_or(0..number("CASES").unwrap_or(3000), |seed| seed..seed + 1) {
        let outcome = std::panic::catch_unwind(|| case(&mut fastrand::Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "SEED={seed}");
    }
}
