//! Runs a program of this server's installation, without ever blocking on it.
use super::process::{self, Ready};
use super::text;
use crate::error::{Error, Kind, Result};
use pgrx::pg_sys as sys;
use std::ffi::{CStr, OsStr};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// It is ended if it is dropped before it is finished.
pub struct Program {
    child: Child,
    output: UnixStream,
    errors: UnixStream,
}

pub enum Outcome {
    Output(Vec<u8>),
    Failed(String),
    TimedOut,
}

pub fn path(name: &str) -> PathBuf {
    // SAFETY: the postmaster has set it to a C string, and nothing changes it.
    let server = unsafe { CStr::from_ptr((&raw const sys::my_exec_path).cast()) };
    Path::new(OsStr::from_bytes(server.to_bytes())).with_file_name(name)
}

fn pipe() -> io::Result<(UnixStream, Stdio)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((ours, OwnedFd::from(theirs).into()))
}

/// True at its end.
fn drain(stream: &mut UnixStream, into: &mut Vec<u8>) -> io::Result<bool> {
    match stream.read_to_end(into) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        read => read.map(|_| true),
    }
}

impl Program {
    /// The password goes by the environment, which unlike a command line no other user can read.
    pub fn start(name: &str, arguments: &[String], password: Option<&str>) -> Result<Program> {
        let native = |text: &str| OsStr::from_bytes(&text::encode(text)).to_owned();
        let start = || {
            let ((output, stdout), (errors, stderr)) = (pipe()?, pipe()?);
            let child = Command::new(path(name))
                .args(arguments.iter().map(|argument| native(argument)))
                .envs(password.map(|password| ("PGPASSWORD", native(password))))
                .env("LC_ALL", "C")
                .stdin(Stdio::null())
                .stdout(stdout)
                .stderr(stderr)
                .spawn()?;
            Ok(Program { child, output, errors })
        };
        start().map_err(|error: io::Error| {
            let hint = "Install this PostgreSQL version's client programs, such as Debian's postgresql-client.";
            Error::setup(format!("could not run {}: {error}", path(name).display()), hint)
        })
    }

    pub fn finish(mut self, deadline: Option<Instant>) -> Result<Outcome> {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let unreadable =
            |error: io::Error| Error::coded(Kind::Local, "58030", format!("could not read from a program: {error}"));
        loop {
            let has_said_all = drain(&mut self.errors, &mut errors).map_err(unreadable)?;
            if drain(&mut self.output, &mut output).map_err(unreadable)? && has_said_all {
                break;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(Outcome::TimedOut);
            }
            process::wait(Some(Ready::Readable(self.output.as_raw_fd())), Duration::from_millis(50));
        }
        Ok(match process::poll(deadline, || self.child.try_wait().map_err(unreadable))? {
            Some(status) if status.success() => Outcome::Output(output),
            Some(status) if errors.is_empty() => Outcome::Failed(status.to_string()),
            Some(_) => Outcome::Failed(text::decode(text::clip(&errors, 2000))),
            None => Outcome::TimedOut,
        })
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
