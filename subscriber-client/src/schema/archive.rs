//! The table of contents of an archive in pg_dump's custom format. For a schema, that is all of it.
//!
//! pg_restore renders an archive as one script, in which nothing reliably marks where an entry ends.

use std::ops::RangeInclusive;

use pgmi_core::model::ddl::Address;
use pgmi_core::model::error::{Error, Result};

/// The minor versions of the format that pg_dump 14 to 19 write.
const VERSIONS: RangeInclusive<u8> = 14..=16;
const POST_DATA: i64 = 4;

#[derive(Debug, Default)]
pub struct ArchiveEntry {
    pub id: u32,
    pub address: Option<Address>,
    pub name: String,
    pub kind: String,
    pub follows_rows: bool,
    /// These two are in the encoding of the dump.
    pub create: Vec<u8>,
    pub drop: Vec<u8>,
    pub schema: Option<String>,
    /// Empty for the database's own. `None` for an object that has no storage.
    pub tablespace: Option<String>,
    pub access_method: Option<String>,
    pub is_partitioned: bool,
    pub owner: Option<String>,
    pub dependencies: Vec<u32>,
}

struct ArchiveReader<'a> {
    rest: &'a [u8],
    version: u8,
    int_bytes: usize,
    offset_bytes: usize,
}

/// In an order in which they can be created.
pub fn entries(archive: &[u8]) -> Result<Vec<ArchiveEntry>> {
    let unreadable = || {
        Error::stop(
            "pg_dump wrote an archive that this release cannot read",
            "put a pg_dump of version 14 to 19 on the PATH",
        )
    };
    let [
        b'P',
        b'G',
        b'D',
        b'M',
        b'P',
        1,
        version,
        _,
        int_bytes @ 1..=7,
        offset_bytes,
        _,
        rest @ ..,
    ] = archive
    else {
        return Err(unreadable());
    };
    let mut reader = ArchiveReader {
        rest,
        version: *version,
        int_bytes: (*int_bytes).into(),
        offset_bytes: (*offset_bytes).into(),
    };
    VERSIONS.contains(version).then(|| reader.contents()).flatten().ok_or_else(unreadable)
}

impl ArchiveReader<'_> {
    fn contents(&mut self) -> Option<Vec<ArchiveEntry>> {
        // The compression, seven fields of a time, and the database's name with two versions.
        self.rest.split_off(..if self.version >= 15 { 1 } else { 1 + self.int_bytes })?;
        self.rest.split_off(..7 * (1 + self.int_bytes))?;
        (0..3).try_for_each(|_| self.bytes().map(drop))?;
        (0..self.int()?).map(|_| self.entry()).collect()
    }

    fn entry(&mut self) -> Option<ArchiveEntry> {
        let id = self.int()?.try_into().ok()?;
        let _has_data = self.int()?;
        let address: Address = (self.text()??.parse().ok()?, self.text()??.parse().ok()?);
        let mut entry = ArchiveEntry {
            id,
            address: (address.0 != 0).then_some(address),
            name: self.text()??,
            kind: self.text()??,
            follows_rows: self.int()? == POST_DATA,
            create: self.bytes()?.unwrap_or_default(),
            drop: self.bytes()?.unwrap_or_default(),
            ..ArchiveEntry::default()
        };
        let _copy_statement = self.bytes()?;
        entry.schema = self.text()?.filter(|name| !name.is_empty());
        (entry.tablespace, entry.access_method) = (self.text()?, self.text()?);
        entry.is_partitioned = self.version >= 16 && self.int()? == i64::from(b'p');
        entry.owner = self.text()?.filter(|name| !name.is_empty());
        let _with_oids = self.bytes()?;
        while let Some(id) = self.text()? {
            entry.dependencies.push(id.parse().ok()?);
        }
        self.rest.split_off(..1 + self.offset_bytes).map(|_| entry)
    }

    /// A sign, and then the magnitude with its lowest byte first.
    fn int(&mut self) -> Option<i64> {
        let (sign, magnitude) = self.rest.split_off(..1 + self.int_bytes)?.split_first()?;
        let magnitude = magnitude.iter().rev().fold(0, |sum, &byte| sum << 8 | i64::from(byte));
        Some(if *sign == 0 { magnitude } else { -magnitude })
    }

    /// The inner `None` is a null string.
    fn bytes(&mut self) -> Option<Option<Vec<u8>>> {
        let Ok(length) = usize::try_from(self.int()?) else { return Some(None) };
        Some(Some(self.rest.split_off(..length)?.to_vec()))
    }

    fn text(&mut self) -> Option<Option<String>> {
        Some(self.bytes()?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }
}

#[cfg(test)]
mod tests {

    #[test]
    fn an_archive_that_is_cut_short_or_too_new_is_an_error() {
        for archive in
            [&b""[..], b"PGDMP\x01\x10\x00\x04\x08\x01\x00", b"PGDMP\x01\x11\x00\x04\x08\x01"]
        {
            assert!(super::entries(archive).unwrap_err().to_string().contains("cannot read"));
        }
    }
}
