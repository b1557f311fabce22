//! Reads any bytes as the packets of either end of a relay's pipe.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pgmi::fuzzing::packets(bytes));
