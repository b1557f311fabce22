//! Making printed fixes work on a database that is read-only by default, as one behind a fence is.
//!
//! Fixes are written all over the client, so they are adapted in one place, when they are printed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pgmi_core::model::error::Side;

/// The second setting is for a client that sends the whole line as one transaction. The third passes the fence's triggers.
const PREFIX: &str = "SET default_transaction_read_only = off; SET transaction_read_only = off; SET pgmi.is_fencing = on; ";

static IS_READ_ONLY: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// Records what the latest connection to this side has found.
pub fn note(side: Side, is_read_only: bool) {
    IS_READ_ONLY[side as usize].store(is_read_only, Relaxed);
}

pub fn adapt_fixes(message: String) -> String {
    let sides = [Side::Source, Side::Target].into_iter();
    sides.filter(|&side| IS_READ_ONLY[side as usize].load(Relaxed)).fold(
        message,
        |message, side| {
            let start = format!("on the {side}, run: ");
            message.replace(&start, &format!("{start}{PREFIX}"))
        },
    )
}
