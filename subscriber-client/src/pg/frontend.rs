//! The server's end of PostgreSQL's protocol, as far as pg_dump needs it: a start without a password, and simple queries.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use super::reply::Reply;

/// pg_dump's longest queries list the OIDs of all tables.
const MAX_MESSAGE_BYTES: u32 = 1 << 30;
const TEXT_OID: u32 = 25;

/// A program that has connected to a socket of pgmi's.
pub struct Frontend {
    socket: BufReader<UnixStream>,
    out: Vec<u8>,
}

fn terminated(text: &str) -> impl Iterator<Item = u8> {
    text.bytes().chain([0])
}

impl Frontend {
    /// `parameters` are the settings that a server reports.
    pub fn greet(socket: UnixStream, parameters: &[(&str, String)]) -> io::Result<Self> {
        let mut own = Self { socket: BufReader::new(socket), out: Vec::new() };
        own.read_body()?;
        own.put(b'R', 0u32.to_be_bytes());
        for (name, value) in parameters {
            own.put(b'S', terminated(name).chain(terminated(value)));
        }
        own.put(b'K', [0; 8]);
        own.say_ready().map(|()| own)
    }

    /// `None` once it has left, or has sent anything but a query.
    pub fn next_query(&mut self) -> io::Result<Option<String>> {
        let mut kind = [0];
        if self.socket.read(&mut kind)? == 0 || kind != *b"Q" {
            return Ok(None);
        }
        let mut body = self.read_body()?;
        body.pop();
        String::from_utf8(body).map(Some).map_err(io::Error::other)
    }

    /// Every column is described as text.
    pub fn answer(&mut self, reply: &Reply) -> io::Result<()> {
        let count = (reply.columns().len() as u16).to_be_bytes();
        if !reply.columns().is_empty() {
            let kind = [&[0; 6][..], &TEXT_OID.to_be_bytes(), &[0xff; 6], &[0; 2]].concat();
            let columns =
                reply.columns().iter().flat_map(|name| terminated(name).chain(kind.clone()));
            self.put(b'T', count.into_iter().chain(columns));
        }
        for row in reply.each_row() {
            let values = row.flat_map(|value| {
                let length = value.map_or(-1, |value| value.len() as i32);
                length.to_be_bytes().into_iter().chain(value.unwrap_or_default().bytes())
            });
            self.put(b'D', count.into_iter().chain(values));
        }
        self.put(b'C', terminated("OK"));
        self.say_ready()
    }

    fn say_ready(&mut self) -> io::Result<()> {
        self.put(b'Z', *b"I");
        self.socket.get_mut().write_all(&std::mem::take(&mut self.out))
    }

    fn put(&mut self, kind: u8, body: impl IntoIterator<Item = u8>) {
        let body: Vec<u8> = body.into_iter().collect();
        self.out.push(kind);
        self.out.extend((body.len() as u32 + 4).to_be_bytes());
        self.out.extend(body);
    }

    fn read_body(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.socket.read_exact(&mut length)?;
        let mut body = vec![0; u32::from_be_bytes(length).clamp(4, MAX_MESSAGE_BYTES) as usize - 4];
        self.socket.read_exact(&mut body).map(|()| body)
    }
}
