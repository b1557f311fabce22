//! Ctrl-C and SIGTERM.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use pgmi_core::model::error::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};

use crate::pg::Interrupt;

/// Raised by Ctrl-C or SIGTERM. A second signal ends the process at once.
pub fn interrupt() -> Result<Interrupt> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())
            .and_then(|_| signal_hook::flag::register(signal, flag.clone()))
            .map_err(|error| Error::fatal(format!("cannot handle signals: {error}")))?;
    }
    // A spool that outgrows the limit on file size is then an error like any full disk.
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::default());
    Ok(Interrupt::from_flag(flag))
}
