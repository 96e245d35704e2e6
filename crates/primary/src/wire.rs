//! The frontend/backend protocol, as far as a walsender needs it.
use bytes::{Buf, BufMut};
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

const LARGEST: usize = 1 << 20;

pub struct Wire {
    socket: TcpStream,
    input: Vec<u8>,
}

pub fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// An ErrorResponse or a NoticeResponse.
pub fn report(tag: u8, fields: &[(char, &str)]) -> Vec<u8> {
    message(tag, (fields.iter().map(|(code, text)| format!("{code}{text}\0")).collect::<String>() + "\0").as_bytes())
}

pub fn error(code: &str, text: &str) -> Vec<u8> {
    report(b'E', &[('S', "ERROR"), ('V', "ERROR"), ('C', code), ('M', text)])
}

/// A result of one row of text, and its completion.
pub fn row(command: &str, columns: &[(&str, Option<&str>)]) -> Vec<u8> {
    let count = (columns.len() as u16).to_be_bytes();
    let mut description = count.to_vec();
    let mut data = count.to_vec();
    for (name, value) in columns {
        description.put_slice(name.as_bytes());
        // No table, of type text, of no fixed length or modifier, in text format.
        description.put_slice(b"\0\0\0\0\0\0\0\0\0\0\x19\xff\xff\xff\xff\xff\xff\0\0");
        data.put_i32(value.map_or(-1, |value| value.len() as i32));
        data.put_slice(value.unwrap_or_default().as_bytes());
    }
    [message(b'T', &description), message(b'D', &data), complete(command)].concat()
}

pub fn complete(command: &str) -> Vec<u8> {
    message(b'C', format!("{command}\0").as_bytes())
}

impl Wire {
    /// Turns down encryption, and lets anyone in.
    pub fn accept(mut socket: TcpStream, major: u32) -> io::Result<Wire> {
        socket.set_nodelay(true)?;
        loop {
            let mut header = [0; 8];
            socket.read_exact(&mut header)?;
            let length = (&header[..4]).get_u32() as usize;
            let code = (&header[4..]).get_u32();
            socket.read_exact(&mut vec![0; length.clamp(8, LARGEST) - 8])?;
            match code >> 16 {
                3 => break,
                _ => socket.write_all(b"N")?,
            }
        }
        let settings = [
            &format!("server_version\0{major}.0"),
            "client_encoding\0UTF8",
            "integer_datetimes\0on",
            "standard_conforming_strings\0on",
        ];
        let settings = settings.map(|setting| message(b'S', format!("{setting}\0").as_bytes())).concat();
        socket.write_all(&[message(b'R', &[0; 4]), settings].concat())?;
        Ok(Wire { socket, input: Vec::new() })
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.write_all(bytes)
    }

    /// The next message's tag and body; `None` if there is none within `patience`.
    pub fn receive(&mut self, patience: Option<Duration>) -> io::Result<Option<(u8, Vec<u8>)>> {
        self.socket.set_read_timeout(patience)?;
        loop {
            if let Some(length) = self.input.get(1..5).map(|mut bytes| bytes.get_u32() as usize) {
                if !(4..=LARGEST).contains(&length) {
                    return Err(ErrorKind::InvalidData.into());
                }
                if self.input.len() > length {
                    let whole: Vec<u8> = self.input.drain(..=length).collect();
                    return Ok(Some((whole[0], whole[5..].to_vec())));
                }
            }
            let mut chunk = [0; 4096];
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(read) => self.input.put_slice(&chunk[..read]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}
