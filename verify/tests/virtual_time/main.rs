//! The checks against the switch model, in virtual time.

mod faults;
mod features;
mod hosts;
mod plans;
mod rig;
