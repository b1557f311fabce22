//! Reads any bytes as an archive of pg_dump.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pgmi::fuzzing::archive(bytes));
