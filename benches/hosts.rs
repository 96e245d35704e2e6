//! Two network namespaces joined by a veth pair, so that a publisher can be on another host. They end with the process.
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

const NEAR: &str = "192.0.2.1";
pub const FAR: &str = "192.0.2.2";

pub struct Hosts {
    near: File,
    far: File,
}

fn ip(words: &str) {
    assert!(Command::new("ip").args(words.split(' ')).status().expect("ip starts").success(), "ip {words} failed");
}

fn new_namespace() -> Option<File> {
    // SAFETY: changes only which network this thread sees.
    if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
        return None;
    }
    ip("link set lo up");
    Some(File::open("/proc/thread-self/ns/net").expect("a namespace"))
}

fn enter(namespace: &File) {
    // SAFETY: as above.
    assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0, "could not enter a namespace");
}

impl Hosts {
    /// Moves this thread to the near host. `None` for a user who may not.
    pub fn new() -> Option<Hosts> {
        let hosts = Hosts { far: new_namespace()?, near: new_namespace()? };
        ip(&format!(
            "link add near up type veth peer name far netns /proc/{}/fd/{}",
            std::process::id(),
            hosts.far.as_raw_fd()
        ));
        ip(&format!("address add {NEAR}/30 dev near"));
        hosts.on_far(|| {
            ip(&format!("address add {FAR}/30 dev far"));
            ip("link set far up");
        });
        Some(hosts)
    }

    /// The processes that `work` starts stay on the far host.
    pub fn on_far<T>(&self, work: impl FnOnce() -> T) -> T {
        enter(&self.far);
        let value = work();
        enter(&self.near);
        value
    }
}
