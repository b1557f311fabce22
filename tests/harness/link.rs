//! A TCP proxy on loopback that stands for the network between two regions.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::free_port;

const READ_BYTES: usize = 64 << 10;
/// What one direction of one connection may have in flight, as a TCP window would allow.
const WINDOW_BYTES: u64 = 6 << 20;
const SLOW_PIECE_BYTES: usize = 4 << 10;
const POLL: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Shape {
    pub round_trip: Duration,
    /// In each direction, for all connections together.
    pub bits_per_second: Option<u64>,
}

struct Wire {
    ends: [TcpStream; 2],
    is_frozen: AtomicBool,
}

impl Wire {
    fn cut(&self) {
        self.is_frozen.store(false, SeqCst);
        self.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }
}

struct Shared {
    shape: Shape,
    bytes: AtomicU64,
    /// For each connection and direction, or 0 for no limit.
    bytes_per_second: AtomicU64,
    /// For each direction, when it will have sent all that it has taken.
    busy_until: Mutex<[Instant; 2]>,
    wires: Mutex<Vec<Arc<Wire>>>,
    is_closed: AtomicBool,
}

pub struct Link {
    pub port: u16,
    shared: Arc<Shared>,
}

impl Link {
    pub fn to(host: &str, port: u16, shape: Shape) -> Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", free_port()))?;
        let shared = Arc::new(Shared {
            shape,
            bytes: 0.into(),
            bytes_per_second: 0.into(),
            busy_until: Mutex::new([Instant::now(); 2]),
            wires: Mutex::default(),
            is_closed: false.into(),
        });
        let (link, host) =
            (Self { port: listener.local_addr()?.port(), shared: shared.clone() }, host.to_owned());
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst))
            {
                let Ok(server) = TcpStream::connect((host.as_str(), port)) else { continue };
                let wire = Arc::new(Wire { ends: [client, server], is_frozen: false.into() });
                shared.with_wires(|wires| {
                    wires.retain(|wire| Arc::strong_count(wire) > 1);
                    wires.push(wire.clone());
                });
                for from in 0..2 {
                    let (shared, wire) = (shared.clone(), wire.clone());
                    thread::spawn(move || shared.forward(&wire, from));
                }
            }
        });
        Ok(link)
    }

    /// The bytes that have crossed, in both directions.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(SeqCst)
    }

    /// From now on, each connection passes this many bytes a second, and buffers the rest as a tunnel does.
    pub fn limit_each(&self, bytes_per_second: Option<u64>) {
        self.shared.bytes_per_second.store(bytes_per_second.unwrap_or(0), SeqCst);
    }

    /// Closes the open connections. New ones still work.
    pub fn cut(&self) {
        self.shared.with_wires(|wires| wires.drain(..).for_each(|wire| wire.cut()));
    }

    /// Stops forwarding on the open connections without closing them. New ones still work.
    pub fn freeze(&self) {
        self.shared
            .with_wires(|wires| wires.iter().for_each(|wire| wire.is_frozen.store(true, SeqCst)));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        // Wakes the listener, so that it sees the flag.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
        self.cut();
    }
}

impl Shared {
    fn with_wires(&self, work: impl FnOnce(&mut Vec<Arc<Wire>>)) {
        work(&mut self.wires.lock().unwrap_or_else(PoisonError::into_inner));
    }

    fn arrival(&self, direction: usize, bytes: usize) -> Instant {
        let seconds =
            self.shape.bits_per_second.map_or(0.0, |rate| bytes as f64 * 8.0 / rate as f64);
        let busy_until =
            &mut self.busy_until.lock().unwrap_or_else(PoisonError::into_inner)[direction];
        *busy_until = Instant::now().max(*busy_until) + Duration::from_secs_f64(seconds);
        *busy_until + self.shape.round_trip / 2
    }

    fn forward(&self, wire: &Wire, from: usize) {
        let (mut input, mut output) = (&wire.ends[from], &wire.ends[1 - from]);
        let _ = output.set_nodelay(true);
        let (sender, queue) = mpsc::channel::<(Instant, Vec<u8>)>();
        let in_flight = &AtomicU64::new(0);
        let thaw = || {
            while wire.is_frozen.load(SeqCst) {
                thread::sleep(10 * POLL);
            }
        };
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut is_open = true;
                for (arrival, bytes) in queue {
                    thread::sleep(arrival.saturating_duration_since(Instant::now()));
                    thaw();
                    let rate = self.bytes_per_second.load(SeqCst);
                    for piece in bytes.chunks(if rate == 0 { READ_BYTES } else { SLOW_PIECE_BYTES })
                    {
                        if rate > 0 && is_open {
                            thread::sleep(Duration::from_secs_f64(
                                piece.len() as f64 / rate as f64,
                            ));
                        }
                        is_open = is_open && output.write_all(piece).is_ok();
                    }
                    in_flight.fetch_sub(bytes.len() as u64, SeqCst);
                    if !is_open {
                        wire.cut();
                    }
                }
                thaw();
                let _ = output.shutdown(Shutdown::Write);
            });
            let mut buffer = vec![0; READ_BYTES];
            while let Ok(length @ 1..) = input.read(&mut buffer) {
                self.bytes.fetch_add(length as u64, SeqCst);
                in_flight.fetch_add(length as u64, SeqCst);
                let _ = sender.send((self.arrival(from, length), buffer[..length].to_vec()));
                while in_flight.load(SeqCst) > WINDOW_BYTES {
                    thread::sleep(POLL);
                }
            }
            drop(sender);
        });
    }
}
