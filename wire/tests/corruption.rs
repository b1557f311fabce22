//! A damaged stream is a typed error: never a panic, a wrong row or a huge allocation.

mod support;

use pgmi_wire::internal::write_frames;
use pgmi_wire::{Decoder, Error};
use support::*;

const STREAM: &[u8] = include_bytes!("golden/v1.pgmi");
const HEADER: &[u8] = b"H\x0aPGMI\x01\x04UTF8";
/// Relation 0, with one column of bytes.
const RELATION: &[u8] = b"R\x0c\0\0\0\0\0\0\x01\0\0\0\0\0";

fn framed(messages: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    write_frames(messages, |frame, _| stream.extend_from_slice(frame));
    stream
}

fn error_in_batch(body: &[u8]) -> Error {
    read(&framed(&[HEADER, RELATION, &[b'I', body.len() as u8], body].concat())).unwrap_err()
}

#[test]
fn a_stream_cut_at_any_byte_is_truncated_unless_a_frame_ends_there() {
    let mut clean_ends = Vec::new();
    for length in 0..=STREAM.len() {
        match read(&STREAM[..length]) {
            Ok(messages) => clean_ends.push(messages.len()),
            Err(error) => assert_eq!(error, Error::Truncated, "at byte {length}"),
        }
    }
    // Nothing, three frames, and the newline after the second.
    assert_eq!(clean_ends, [0, 4, 13, 13, 16]);
}

#[test]
fn a_stream_can_arrive_one_byte_at_a_time() {
    let (mut decoder, mut messages) = (Decoder::new(), 0);
    for byte in STREAM.chunks(1) {
        decoder.push(byte);
        while decoder.next_message().unwrap().is_some() {
            messages += 1;
        }
    }
    assert_eq!((messages, decoder.finish()), (16, Ok(())));
}

#[test]
fn every_flipped_bit_is_caught() {
    for bit in 0..STREAM.len() * 8 {
        let mut stream = STREAM.to_vec();
        stream[bit / 8] ^= 1 << (bit % 8);
        assert!(read(&stream).is_err(), "bit {bit}");
    }
}

#[test]
fn a_lone_row_is_checked_like_any_other() {
    assert_eq!(error_in_batch(b"\0\x01\0"), Error::Truncated);
    assert_eq!(error_in_batch(b"\0\x01\0\x08"), Error::Corrupt("unknown column tag"));
    // A NULL, and a byte too many.
    assert!(matches!(error_in_batch(b"\0\x01\0\x01\0"), Error::Corrupt(_)));
}

#[test]
fn damage_under_a_good_checksum_is_an_error_or_whole_rows() {
    let length = usize::from(STREAM[1] & 0x7f) | usize::from(STREAM[2]) << 7;
    let messages = &STREAM[3..3 + length];
    let mut errors = 0;
    for at in 0..messages.len() {
        let mut damaged = messages.to_vec();
        damaged[at] ^= 1 << (scramble(at as u64) % 8);
        let stream = framed(&damaged);
        if read(&stream).is_err() {
            errors += 1;
            continue;
        }
        for batch in batches(&stream) {
            assert!(
                columns_of(&batch).iter().all(|(_, values)| values.len() == batch.rows()),
                "byte {at}"
            );
        }
    }
    assert!(errors > 100, "only {errors} were noticed");
}

#[test]
fn absurd_sizes_are_refused_by_name() {
    let too_large = |error: Error| match error {
        Error::TooLarge { what, .. } => what,
        other => panic!("{other:?}"),
    };
    assert_eq!(too_large(read(b"P\xff\xff\xff\xff\x0f").unwrap_err()), "bytes in a frame");
    assert_eq!(too_large(error_in_batch(b"\0\xff\xff\xff\x7f")), "rows in a batch");
    assert_eq!(
        too_large(error_in_batch(b"\0\x01\0\0\0\x80\x80\x80\x80\x80\x40")),
        "bytes in a value"
    );
    // 65,536 values, each padded to a megabyte.
    assert_eq!(
        too_large(error_in_batch(b"\0\x80\x80\x04\0\0\x09\x01\x80\x80\x80\x01\0")),
        "bytes of expanded values"
    );
    assert_eq!(
        too_large(error_in_batch(&[b"\0\x01\0\0".as_slice(), &[1; 40]].concat())),
        "nested codecs"
    );
    assert_eq!(
        too_large(read(&framed(&[HEADER, b"R\x08\0\0\0\0\0\0\xff\x7f"].concat())).unwrap_err()),
        "columns"
    );
}

#[test]
fn a_value_that_declares_a_gigabyte_fails_at_its_first_block() {
    let error = error_in_batch(b"\0\x01\0\0\0\x80\x80\x80\x80\x08\x02\x01x");
    assert_eq!(error, Error::Corrupt("a compressed block does not hold what it declares"));
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let error = read(&framed(b"H\x08PGMI\x03new")).unwrap_err();
    assert_eq!(error, Error::VersionTooNew(3));
    assert!(error.to_string().contains("format version 3"));
}

#[test]
fn changes_need_a_header_and_their_relation() {
    assert_eq!(
        read(&framed(RELATION)).unwrap_err(),
        Error::Corrupt("it does not open with a header")
    );
    assert_eq!(
        error_in_batch(b"\x01\x01"),
        Error::Corrupt("a change names a relation that was not described")
    );
}

#[test]
fn the_messages_of_version_2_are_checked_too() {
    let error_in =
        |message: &[u8]| read(&framed(&[HEADER, RELATION, message].concat())).unwrap_err();
    assert_eq!(error_in(b"M\x03\0\x01\x06"), Error::Corrupt("a state or flag is out of range"));
    assert_eq!(error_in(b"G\x05\x03\0G\x01\0"), Error::Corrupt("a group holds another group"));
    assert_eq!(error_in(b"G\x04\x02\0C\x03"), Error::Truncated);
    assert!(matches!(
        error_in(b"G\x03\x81\x80\x40"),
        Error::TooLarge { what: "bytes in a group", .. }
    ));
    // One array with an empty header, which declares 2^29 elements.
    assert!(matches!(
        error_in_batch(b"\0\x01\0\0\x0c\0\0\0\x80\x80\x80\x80\x04"),
        Error::TooLarge { what: "bytes of expanded values", .. }
    ));
    assert_eq!(
        error_in_batch(b"\0\x01\0\0\x0c\0\0\0\x02\x02"),
        Error::Corrupt("an element of an array is unchanged")
    );
}
