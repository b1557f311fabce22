//! Reads any bytes as pgoutput's messages, each after a byte with its length. Whatever frames come of
//! them must be readable.
#![no_main]

#[path = "../wire/tests/support/pgoutput.rs"]
mod support;

use pgmi_wire::internal::Form;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&first, mut rest)) = bytes.split_first() else { return };
    let messages = std::iter::from_fn(|| {
        let length = *rest.split_off_first()?;
        rest.split_off(..usize::from(length))
    });
    let form = if first % 2 == 0 { Form::Binary } else { Form::Text };
    support::read_all(&support::feed(messages, form, None).0);
});
