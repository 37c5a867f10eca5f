//! What takes a FAIL back, whichever check gave it.

use anyhow::Result;

use super::{Check, Judgement};
use crate::session::Session;

pub fn review(session: &mut Session<'_>, check: Check, failure: Judgement) -> Result<Judgement> {
    // These judge headers, advertisements and routes, which no watchdog changes.
    if matches!(check, Check::Path | Check::Dcbx | Check::Ecmp) {
        return Ok(failure);
    }
    if let Some(host) = session.storming {
        let name = session.name(host);
        return Ok(failure.or_host(
            format!("the pauses of {name} tripped the switch's PFC watchdog"),
            &format!("But {name} did not keep up, and paused its port: give it an idle core, or use a slower port"),
        ));
    }
    Ok(failure)
}
