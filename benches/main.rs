//! The side-by-side benchmark. `bench [SECTION...]`, where a section is `drain`, a workload's name, or one of `SECTIONS`.
mod chart;
mod contender;
mod drain;
mod floor;
mod hosts;
mod moving;
mod others;
mod proving;
mod reporting;
mod sink;
mod workloads;

const SECTIONS: [(&str, fn()); 14] = [
    ("latency", others::latency),
    ("scale", others::scale),
    ("unix-socket", others::unix_socket),
    ("parallel", others::parallel),
    ("raw", others::raw),
    ("copy", others::copy),
    ("verify", others::verify),
    ("audit", proving::audit),
    ("hooks", proving::hooks),
    ("clone", moving::clone),
    ("switchover", moving::switchover),
    ("mappings", reporting::mappings),
    ("shards", reporting::shards),
    ("idle", reporting::idle),
];

/// A whole number from the environment.
fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).collect();
    let wants = |name: &str| asked.is_empty() || asked.iter().any(|section| section == name);
    let mut chosen = workloads::all(setting("SIZE", 200_000));
    chosen.retain(|workload| wants("drain") || wants(workload.name));
    if !chosen.is_empty() {
        drain::compare(&chosen, hosts::Hosts::new().as_ref());
    }
    SECTIONS.iter().filter(|(name, _)| wants(name)).for_each(|(_, section)| section());
}
