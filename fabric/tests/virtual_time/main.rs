//! The switch frame by frame, scenario files, and whole fabrics in the simulator.

mod collectives;
mod experiments;
mod fabrics;
mod faults;
mod files;
mod mrc;
mod overrides;
mod played;
mod profiles;
mod schemes;
mod software_hosts;
mod switch;
