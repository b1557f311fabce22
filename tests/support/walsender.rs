//! Just enough of the replication protocol to run SQL and then a stream on one connection, which
//! neither the client nor pg_recvlogical does.

use std::io::{Read, Write};
use std::net::TcpStream;

use pgmi_wire::{Decoder, Message};

pub struct Walsender(TcpStream);

impl Walsender {
    pub fn connect(port: u16) -> Self {
        let mut this = Self(TcpStream::connect(("127.0.0.1", port)).unwrap());
        this.send(b"", b"\0\x03\0\0user\0postgres\0database\0postgres\0replication\0database\0\0");
        this.finish();
        this
    }

    /// The cells of all rows, with `|` between them.
    pub fn query(&mut self, statement: &str) -> String {
        self.send(b"Q", format!("{statement}\0").as_bytes());
        self.finish()
    }

    /// Streams from slot `s` up to the first commit, and ends the stream.
    pub fn stream_one_transaction(&mut self) -> Vec<Message> {
        self.send(b"Q", b"START_REPLICATION SLOT s LOGICAL 0/0 (publication_names 'pub')\0");
        let (mut decoder, mut messages) = (Decoder::new(), Vec::new());
        while !messages.iter().any(|message| matches!(message, Message::Commit(_))) {
            if let (b'd', body) = self.receive()
                && body[0] == b'w'
            {
                decoder.push(&body[25..]);
                messages.extend(std::iter::from_fn(|| decoder.next_message().unwrap()));
            }
        }
        self.send(b"c", b"");
        self.finish();
        messages
    }

    fn finish(&mut self) -> String {
        let mut cells = Vec::new();
        loop {
            match self.receive() {
                (b'Z', _) => return cells.join("|"),
                (b'D', body) => {
                    let mut rest = &body[2..];
                    while let Some((length, after)) = rest.split_first_chunk() {
                        let (cell, after) =
                            after.split_at(i32::from_be_bytes(*length).max(0) as usize);
                        cells.push(String::from_utf8_lossy(cell).into_owned());
                        rest = after;
                    }
                }
                _ => {}
            }
        }
    }

    fn send(&mut self, kind: &[u8], body: &[u8]) {
        self.0.write_all(&[kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat()).unwrap();
    }

    fn receive(&mut self) -> (u8, Vec<u8>) {
        let mut header = [0; 5];
        self.0.read_exact(&mut header).unwrap();
        let mut body = vec![0; u32::from_be_bytes(header[1..].try_into().unwrap()) as usize - 4];
        self.0.read_exact(&mut body).unwrap();
        assert_ne!(header[0], b'E', "{}", String::from_utf8_lossy(&body));
        (header[0], body)
    }
}
