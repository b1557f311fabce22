//! Reads any text as the SQL statements of a source.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pgmi::fuzzing::statements(bytes));
