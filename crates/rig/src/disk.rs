//! A small file system of its own, which can be filled.
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub struct Disk(PathBuf);

impl Disk {
    /// `None` without the right to mount.
    pub fn mount(path: PathBuf) -> Option<Disk> {
        std::fs::create_dir(&path).expect("a directory");
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=384m", "tmpfs"]).arg(&path).stderr(Stdio::null());
        mount.status().is_ok_and(|status| status.success()).then(|| Disk(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Takes whatever space is free, also what has been freed since the last call.
    pub fn fill(&self) {
        let mut ballast =
            std::fs::File::options().create(true).append(true).open(self.0.join("ballast")).expect("a file");
        let full =
            std::io::copy(&mut std::io::repeat(0), &mut std::io::BufWriter::with_capacity(1 << 20, &mut ballast));
        assert_eq!(full.expect_err("a disk has an end").kind(), std::io::ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        std::fs::remove_file(self.0.join("ballast")).expect("the ballast");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
