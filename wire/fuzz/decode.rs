//! Reads any bytes as a stream, and again as messages under a good checksum, which is what lets
//! the fuzzer reach the codecs.
#![no_main]

use pgmi_wire::internal::write_frames;
use pgmi_wire::{Change, Decoder, Error, Message};

fn read(mut decoder: Decoder) -> Result<(), Error> {
    while let Some(message) = decoder.next_message()? {
        if let Message::Change(Change::Batch(batch)) = message {
            let mut rows = batch.decode()?;
            assert_eq!(rows.len(), batch.rows());
            rows.retain_owners(|xid| xid % 2 == 0);
            let width = batch.operation().cells(batch.relation()).count();
            assert!(rows.iter().take(16).all(|row| row.cells().count() == width));
        }
    }
    decoder.finish()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut raw, mut framed) = (Decoder::new(), Decoder::new());
    raw.push(bytes);
    write_frames(bytes, |frame, _| framed.push(frame));
    let _ = (read(raw), read(framed));
});
