//! Runs a program of this server's installation, without ever blocking on it.
use super::process::{self, Ready};
use super::{libpq, text};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use pgrx::pg_sys as sys;
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, OsStr, c_int};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

thread_local! {
    /// A process that is terminated runs no destructors. Its child would be left to the postmaster, if that is process 1,
    /// which takes the failure of any child for a crash of the server.
    static CHILDREN: RefCell<Vec<Child>> = RefCell::default();
    static ENDS_CHILDREN: Cell<bool> = const { Cell::new(false) };
}

/// It is ended if it is dropped, or this process exits, before it is finished.
pub struct Program {
    id: u32,
    streams: [UnixStream; 2],
    /// Its output and its errors.
    said: [Vec<u8>; 2],
}

pub enum Outcome {
    Output(Vec<u8>),
    Failed(String),
}

/// How a client of libpq is to connect. Deliberately not `Debug`.
pub struct Login {
    /// It is fit for a command line, which any user can read.
    pub conninfo: String,
    pub secrets: libpq::Options,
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

fn drain(stream: &mut UnixStream, into: &mut Vec<u8>) -> io::Result<()> {
    match stream.read_to_end(into) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

impl Program {
    /// The password goes by the environment, and other secrets as a service file on standard input.
    pub fn start(name: &str, arguments: &[String], login: &Login) -> Result<Program> {
        let native = |text: &str| OsStr::from_bytes(&text::encode(text)).to_owned();
        let start = || {
            let mut command = Command::new(path(name));
            let mut service = String::from("[secrets]\n");
            for (option, value) in &login.secrets {
                if option == "password" {
                    command.env("PGPASSWORD", native(value));
                } else {
                    service += &format!("{option}={value}\n");
                    command.envs([("PGSERVICEFILE", "/dev/stdin"), ("PGSERVICE", "secrets")]);
                }
            }
            let (stdin, mut feeder) = io::pipe()?;
            // libpq refuses a line that is longer, and the pipe takes this much without a reader.
            feeder.write_all(text::clip(&text::encode(&service), 4096))?;
            let (output, stdout) = pipe()?;
            let (errors, stderr) = pipe()?;
            command
                .args(arguments.iter().map(|argument| native(argument)))
                .arg(native(&format!("--dbname={}", login.conninfo)));
            let id = adopt(command.env("LC_ALL", "C").stdin(stdin).stdout(stdout).stderr(stderr).spawn()?);
            Ok(Program { id, streams: [output, errors], said: Default::default() })
        };
        start().map_err(|error: io::Error| {
            let hint = "Install this PostgreSQL version's client programs, such as Debian's postgresql-client.";
            Error::setup(format!("could not run {}: {error}", path(name).display()), hint)
        })
    }

    /// Takes what it has written. `None` while it runs.
    pub fn outcome(&mut self) -> Result<Option<Outcome>> {
        let unreadable = |error: io::Error| {
            Error::coded(Kind::Local, sqlstate::IO_ERROR, format!("could not read from a program: {error}"))
        };
        let exit = |children: &mut Vec<Child>| {
            children.iter_mut().find(|child| child.id() == self.id).map_or(Ok(None), Child::try_wait)
        };
        let status = CHILDREN.with_borrow_mut(exit).map_err(unreadable)?;
        for (stream, said) in self.streams.iter_mut().zip(&mut self.said) {
            drain(stream, said).map_err(unreadable)?;
        }
        let [output, errors] = &mut self.said;
        Ok(status.map(|status| match status.success() {
            true => Outcome::Output(std::mem::take(output)),
            false if errors.is_empty() => Outcome::Failed(status.to_string()),
            false => Outcome::Failed(text::decode(text::clip(errors, 2000))),
        }))
    }

    /// Sleeps until it writes or ends, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        process::wait(Some(Ready::Readable(self.streams[0].as_raw_fd())), longest);
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        end_children(|child| child.id() == self.id)
    }
}

fn adopt(child: Child) -> u32 {
    unsafe extern "C-unwind" fn at_exit(_code: c_int, _argument: sys::Datum) {
        end_children(|_| true)
    }
    let id = child.id();
    CHILDREN.with_borrow_mut(|children| children.push(child));
    if !ENDS_CHILDREN.replace(true) {
        // SAFETY: the callback is static, and calls nothing of the server's.
        unsafe { sys::on_proc_exit(Some(at_exit), 0.into()) }
    }
    id
}

fn end_children(is_chosen: impl Fn(&mut Child) -> bool) {
    CHILDREN.with_borrow_mut(|children| {
        for mut child in children.extract_if(.., is_chosen) {
            let _ = child.kill();
            let _ = child.wait();
        }
    })
}
