//! A relay at the source's end of the shaped link. It stands in for ssh, without the encryption.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::Result;
use pgmi_harness::{Link, Shape, free_port};

/// With this first argument and a port, the benchmark's program is the command of `--relay`.
pub const CONNECT: &str = "connect-to-relay";

pub struct RelayLink {
    pub link: Link,
    port: u16,
    is_closed: Arc<AtomicBool>,
}

impl RelayLink {
    /// Each connection over the link gets a relay, which reaches `source` directly.
    pub fn start(pgmi: &Path, source: &str, shape: Shape) -> Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", free_port()))?;
        let (port, is_closed) = (listener.local_addr()?.port(), Arc::<AtomicBool>::default());
        let (pgmi, source, stop) = (pgmi.to_owned(), source.to_owned(), is_closed.clone());
        thread::spawn(move || -> Result<()> {
            for socket in listener.incoming().flatten().take_while(|_| !stop.load(Relaxed)) {
                socket.set_nodelay(true)?;
                let (input, output) = (OwnedFd::from(socket.try_clone()?), OwnedFd::from(socket));
                let mut relay = Command::new(&pgmi)
                    .arg("relay")
                    .env("PGMI_SOURCE", &source)
                    .stdin(input)
                    .stdout(output)
                    .spawn()?;
                thread::spawn(move || relay.wait());
            }
            Ok(())
        });
        Ok(Self { link: Link::to("127.0.0.1", port, shape)?, port, is_closed })
    }

    pub fn command(&self) -> Result<String> {
        Ok(format!("{} {CONNECT} {}", shell_word(&std::env::current_exe()?), self.link.port))
    }
}

impl Drop for RelayLink {
    fn drop(&mut self) {
        self.is_closed.store(true, Relaxed);
        // Wakes the listener, so that it sees the flag.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

pub fn shell_word(word: &(impl AsRef<OsStr> + ?Sized)) -> String {
    format!("'{}'", word.as_ref().display().to_string().replace('\'', r"'\''"))
}

/// Joins standard input and output to a port on loopback.
pub fn connect(port: u16) -> Result<()> {
    let mut socket = TcpStream::connect(("127.0.0.1", port))?;
    socket.set_nodelay(true)?;
    let mut writing = socket.try_clone()?;
    thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::stdin(), &mut writing);
        writing.shutdown(Shutdown::Write)
    });
    let (mut buffer, mut output) = (vec![0; 64 << 10], std::io::stdout());
    while let length @ 1.. = socket.read(&mut buffer)? {
        output.write_all(&buffer[..length])?;
        output.flush()?;
    }
    Ok(())
}
