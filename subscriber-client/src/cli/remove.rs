//! `pgmi drop`.

use pgmi_core::model::error::{Result, Side};

use super::arguments::DropArguments;
use super::signals;
use crate::cutover::Removal;
use crate::pg::Server;
use crate::server::removal::remove_move;

pub fn drop_subscription(arguments: &DropArguments) -> Result<bool> {
    let interrupt = signals::interrupt()?;
    let server = |side: Side, conninfo: &Option<String>, is_gone: bool| {
        (!is_gone)
            .then(|| Server::new(side, conninfo.as_deref().unwrap_or_default(), &interrupt))
            .transpose()
    };
    let removal = Removal {
        source: server(Side::Source, &arguments.source, arguments.target_only)?,
        target: server(Side::Target, &arguments.target, arguments.source_only)?,
        slot: arguments.slot.clone(),
        named: arguments.slot.clone(),
        with_reverse: (arguments.with_reverse || arguments.keep_reverse)
            .then_some(arguments.with_reverse),
    };
    Ok(remove_move(&removal)? || removal.run().map(|()| true)?)
}
