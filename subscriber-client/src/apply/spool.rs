//! The changes of one source transaction, still compressed, until its commit arrives.
//!
//! A large transaction moves to a file that has no name: only this process can read it, and it is
//! gone when the process ends, however it ends. The file holds frames, so it has their checksums.

use std::collections::VecDeque;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pgmi_core::model::error::{Error, Result};
use pgmi_wire::internal::write_frames;
use pgmi_wire::{Change, Decoder, Message, Operation, Relation};
use rustc_hash::FxHashMap;

/// What all spools together keep in memory, and what one of them keeps once that is used up.
const SHARED_MEMORY: usize = 32 << 20;
const OWN_MEMORY: usize = 64 << 10;
const READ_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct SpoolDir {
    path: Arc<Path>,
    in_memory: Arc<AtomicUsize>,
}

impl SpoolDir {
    /// Fails now, and not during a large load, if the directory cannot be written.
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        // /tmp is often held in memory, which a spool is meant to spare.
        let usual = || {
            std::env::var_os("TMPDIR")
                .filter(|dir| !dir.is_empty())
                .map_or("/var/tmp".into(), PathBuf::from)
        };
        let path = chosen.map_or_else(usual, Path::to_owned);
        let dir = Self { path: path.into(), in_memory: Arc::default() };
        dir.create_file().map_err(|error| dir.failure(error))?;
        Ok(dir)
    }

    fn create_file(&self) -> io::Result<File> {
        let file = tempfile::tempfile_in(&self.path)?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        Ok(file)
    }

    fn failure(&self, error: io::Error) -> Error {
        Error::fatal(error)
            .context(format!("cannot use the spool in {}", self.path.display()))
            .with_hint(
                "give --spool-dir a writable directory with room for the largest transaction, \
             compressed, then run again; nothing is lost",
            )
    }
}

pub struct Spool {
    dir: SpoolDir,
    file: Option<File>,
    file_bytes: u64,
    /// Reads the file.
    decoder: Decoder,
    /// The relations that the changes in the file name, by their addresses.
    spilled_relations: FxHashMap<usize, Arc<Relation>>,
    /// The changes that follow those in the file.
    recent: Vec<Change>,
    recent_bytes: usize,
    rows: usize,
    has_only_inserts: bool,
    has_truncate: bool,
}

impl Spool {
    pub fn new(dir: &SpoolDir) -> Self {
        Self {
            dir: dir.clone(),
            file: None,
            file_bytes: 0,
            decoder: Decoder::new(),
            spilled_relations: FxHashMap::default(),
            recent: Vec::new(),
            recent_bytes: 0,
            rows: 0,
            has_only_inserts: true,
            has_truncate: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes() == 0
    }

    pub fn bytes(&self) -> u64 {
        self.file_bytes + self.recent_bytes as u64
    }

    /// `stream` is the decoder that the change came from.
    pub fn push(&mut self, change: Change, stream: &Decoder) -> Result<()> {
        self.rows += change.rows();
        self.has_only_inserts &=
            matches!(&change, Change::Batch(batch) if batch.operation() == Operation::Insert);
        self.has_truncate |= matches!(change, Change::Truncate(_));
        let bytes = change.encoded().len() + size_of::<Change>();
        self.recent.push(change);
        self.recent_bytes += bytes;
        let in_memory = self.dir.in_memory.fetch_add(bytes, Relaxed) + bytes;
        if self.recent_bytes > OWN_MEMORY && (in_memory > SHARED_MEMORY || self.file.is_some()) {
            self.spill(stream).map_err(|error| self.dir.failure(error))?;
        }
        Ok(())
    }

    fn spill(&mut self, stream: &Decoder) -> io::Result<()> {
        self.decoder = stream.fork();
        for relation in self.recent.iter().flat_map(Change::relations) {
            self.spilled_relations.insert(Arc::as_ptr(relation) as usize, relation.clone());
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(self.dir.create_file()?),
        };
        let mut out = io::BufWriter::new(file);
        let mut written = Ok(());
        for change in self.recent.drain(..) {
            write_frames(change.encoded(), |frame, _| {
                if written.is_ok() {
                    written = out.write_all(frame);
                    self.file_bytes += frame.len() as u64;
                }
            });
        }
        self.dir.in_memory.fetch_sub(std::mem::take(&mut self.recent_bytes), Relaxed);
        written.and_then(|()| out.flush())
    }

    /// The relations that its changes name, some more than once.
    pub fn relations(&self) -> impl Iterator<Item = &Arc<Relation>> {
        self.spilled_relations.values().chain(self.recent.iter().flat_map(Change::relations))
    }

    /// The changes in order.
    pub fn changes(&self) -> impl Iterator<Item = Result<Change>> {
        let mut reader = self.file.as_ref().map(|file| (file, self.decoder.fork()));
        let mut offset = 0;
        let mut ready = VecDeque::new();
        let spilled = std::iter::from_fn(move || {
            while ready.is_empty() {
                let (file, decoder) = reader.as_mut()?;
                let length = READ_BYTES.min(self.file_bytes - offset);
                let outcome = self.read(file, offset, length, decoder, &mut ready);
                offset += length;
                if outcome.is_err() || length == 0 {
                    reader = None;
                    return outcome.err().map(Err);
                }
            }
            ready.pop_front().map(Ok)
        });
        spilled.chain(self.recent.iter().cloned().map(Ok))
    }

    fn read(
        &self,
        file: &File,
        offset: u64,
        length: u64,
        decoder: &mut Decoder,
        ready: &mut VecDeque<Change>,
    ) -> Result<()> {
        // The source still has the transaction, so a new session fetches it again.
        let damaged = |error: pgmi_wire::Error| {
            Error::transient(error)
                .context(format!("the spool in {} is damaged", self.dir.path.display()))
        };
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, offset).map_err(|error| self.dir.failure(error))?;
        decoder.push(&bytes);
        while let Some(message) = decoder.next_message().map_err(damaged)? {
            if let Message::Change(change) = message {
                ready.push_back(change);
            }
        }
        if length == 0 { decoder.finish().map_err(damaged) } else { Ok(()) }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn has_only_inserts(&self) -> bool {
        self.has_only_inserts
    }

    pub fn has_truncate(&self) -> bool {
        self.has_truncate
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.dir.in_memory.fetch_sub(self.recent_bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn spilled(dir: &Path) -> (Spool, Vec<Vec<u8>>) {
        let mut decoder = Decoder::new();
        decoder.push(include_bytes!("../../../wire/tests/golden/v1.pgmi"));
        let mut spool = Spool::new(&SpoolDir::open(Some(dir)).unwrap());
        let mut pushed = Vec::new();
        // The changes of the golden stream's first session.
        while pushed.len() < 5 {
            if let Message::Change(change) = decoder.next_message().unwrap().unwrap() {
                pushed.push(change.encoded().to_vec());
                spool.push(change, &decoder).unwrap();
                if pushed.len() == 3 {
                    spool.spill(&decoder).unwrap();
                }
            }
        }
        (spool, pushed)
    }

    #[test]
    fn changes_come_back_in_order_from_a_private_file_with_no_name() {
        let dir = tempfile::tempdir().unwrap();
        let (spool, pushed) = spilled(dir.path());
        let read: Vec<_> = spool.changes().map(|c| c.unwrap().encoded().to_vec()).collect();
        assert_eq!(read, pushed);
        let metadata = spool.file.as_ref().unwrap().metadata().unwrap();
        assert_eq!((metadata.nlink(), metadata.mode() & 0o077), (0, 0));
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_damaged_file_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let (spool, _) = spilled(dir.path());
        spool.file.as_ref().unwrap().write_all_at(b"oops", spool.file_bytes / 2).unwrap();
        let error = spool.changes().find_map(Result::err).unwrap();
        assert!(error.to_string().contains("is damaged"), "{error}");
    }
}
