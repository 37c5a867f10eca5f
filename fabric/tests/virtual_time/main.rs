//! The switch frame by frame, scenario files, and whole fabrics in the simulator.

mod collectives;
mod experiments;
mod fabrics;
mod files;
mod mrc;
mod profiles;
mod schemes;
mod software_hosts;
mod switch;
