//! The checks against the switch model, in virtual time.

mod classes;
mod curves;
mod drivers;
mod faults;
mod features;
mod generated;
mod hosts;
mod link;
mod plans;
mod rig;
mod scope;
mod several_switches;
mod sonic;
