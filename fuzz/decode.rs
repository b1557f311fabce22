//! Reads any bytes as a stream, and again as messages under a good checksum, which is what lets
//! the fuzzer reach the codecs.
#![no_main]

use pgmi_wire::internal::write_frames;
use pgmi_wire::{Decoder, Error, Message};

fn read(mut decoder: Decoder) -> Result<(), Error> {
    while let Some(message) = decoder.next_message()? {
        if let Message::Change(change) = message {
            let mut changes = change.decode()?;
            assert_eq!(changes.iter().count(), change.rows());
            changes.retain_owners(|xid| xid % 2 == 0);
            assert_eq!(changes.iter().count(), changes.rows().len());
            for (operation, row) in changes.iter().take(16) {
                assert_eq!(row.cells().count(), operation.cells(&change.relations()[0]).count());
            }
        }
    }
    decoder.finish()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut raw = Decoder::new();
    raw.push(bytes);
    let _ = read(raw);
    let mut framed =
        if bytes.len().is_multiple_of(2) { Decoder::with_mixed_batches() } else { Decoder::new() };
    write_frames(bytes, |frame, _| framed.push(frame));
    let _ = read(framed);
});
