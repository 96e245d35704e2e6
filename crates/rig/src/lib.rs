//! Scratch PostgreSQL servers on loopback. Anything that goes wrong is a panic, as tests and benchmarks want.
mod cluster;
mod db;
mod disk;
mod link;
mod relay;

pub use cluster::{Cluster, Install, free_port};
pub use db::Db;
pub use disk::Disk;
pub use link::{Link, Traffic};
pub use relay::Relay;

use std::time::{Duration, Instant};

/// Long enough for a loaded machine: it only bounds how long a failing test takes.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `condition` holds.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep((began.elapsed() / 50).clamp(Duration::from_millis(2), Duration::from_millis(20)));
    }
}

/// `pid` is a process of a scratch server.
pub fn signal(pid: i32, signal: i32) {
    assert!(pid > 1);
    // SAFETY: sends a signal to one process.
    unsafe { libc::kill(pid, signal) };
}

/// A process's anonymous memory in MB; `None` once it has gone.
pub fn private_mb(pid: i32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(
        status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"))?
            .trim()
            .trim_end_matches(" kB")
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

/// The processor time that a process has used; `None` once it has gone.
pub fn cpu_seconds(pid: i32) -> Option<f64> {
    let figures = std::fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
    Some(figures.split(' ').next()?.parse::<f64>().ok()? / 1e9)
}
