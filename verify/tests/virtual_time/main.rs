//! The checks against the switch model, in virtual time.

mod drivers;
mod faults;
mod features;
mod hosts;
mod plans;
mod rig;
mod sonic;
